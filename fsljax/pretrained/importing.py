"""Checkpoints of the RENet authors' code, and ResNet-12 backbones of RFS and SKD."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from fsljax import files
from fsljax.backbones import ResNet12
from fsljax.config import recipes
from fsljax.datasets import benchmarks
from fsljax.errors import UserError, get_entry, make_missing_extra_error
from fsljax.heads.renet.head import RENet
from fsljax.model import Model, Provenance
from fsljax.network import Network
from fsljax.nn import torch_keys
from fsljax.pretrained.repository import read_safetensors
from fsljax.transforms.preprocess import Preprocessing

_RFS_CIFAR = Preprocessing(32, 32, (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761))
_RFS_IMAGENET = Preprocessing(
    84,
    84,
    tuple(x / 255 for x in (120.39586422, 115.59361427, 104.54012653)),
    tuple(x / 255 for x in (70.68188272, 68.27635443, 72.54505529)),
)
_RENET_KEYS = [
    *torch_keys.make_resnet_renames("encoder."),
    *torch_keys.make_conv_norm_renames(r"head\.scr\.block\.(\w+)", r"scr_module.1.\1.0", r"scr_module.1.\1.1"),
    *torch_keys.make_conv_norm_renames(r"head\.cca\.project", "cca_1x1.0", "cca_1x1.1"),
    *torch_keys.make_conv_norm_renames(
        r"head\.cca\.widen\.(\w+)", r"cca_module.conv.0.\1.0", r"cca_module.conv.0.\1.1"
    ),
    *torch_keys.make_conv_norm_renames(
        r"head\.cca\.narrow\.(\w+)", r"cca_module.conv.2.\1.0", r"cca_module.conv.2.\1.1"
    ),
    (r"^head\.fc\.kernel", "fc.weight"),
    (r"^head\.fc\.bias", "fc.bias"),
]
_TRAINING_HEADS = r"(rot_)?classifier\.(weight|bias)"
# Beside the weights, RFS and SKD store their command line and their optimiser, whose rate becomes a NumPy scalar.
_SCALAR = np.float64().__reduce__()[0]
_SAFE_GLOBALS = [
    argparse.Namespace,
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")),
]


def import_checkpoint(
    file: files.PathLike, trained_on: str, attention_temperature: float | None = None, **preprocessing: Any
) -> Model:
    """Convert a PyTorch checkpoint to a model.

    Args:
        file: A .safetensors or .pth file.
        trained_on: The benchmark whose base classes it was trained on.
        attention_temperature: For RENet. The default is the authors' value for that benchmark.
        **preprocessing: `size`, `resize`, `mean` or `std`, in place of the values in the authors' code.
    """
    get_entry("benchmark", trained_on, dict.fromkeys(("cub", *benchmarks.BENCHMARKS)))
    state = _read_state(Path(file).expanduser())
    is_renet = any(key.startswith(("scr_module.", "cca_")) for key in state)
    prefix = "encoder." if is_renet else ""
    if not any(key.startswith(f"{prefix}layer") for key in state):
        raise UserError(
            f"{file} is not a checkpoint of RENet, RFS or SKD: its keys start with {next(iter(state), None)!r}."
        )

    def get_length(key: str, default: int) -> int:
        """A missing key is reported later, together with all the others."""
        return len(state[key]) if key in state else default

    widths = tuple(get_length(f"{prefix}layer{n}.0.bn1.bias", default) for n, default in enumerate(ResNet12.widths, 1))
    if is_renet:
        benchmark = "cub_feat" if trained_on == "cub" else trained_on
        recipe = recipes.make_renet_config("cub_feat" if benchmarks.is_cub(benchmark) else benchmark, shot=1)
        head = RENet(
            class_count=get_length("fc.bias", 1),
            hidden=get_length("cca_1x1.1.bias", 64),
            attention_temperature=attention_temperature or recipe.renet.attention_temperature,
        )
        network = Network(ResNet12(widths=widths), head)
        variables = torch_keys.load_state_dict(network, state, _RENET_KEYS, "", file)
        default_preprocessing = recipes.get_preprocessing(recipe)
    else:
        benchmark, network = benchmarks.get_canonical_name(trained_on), Network(ResNet12(widths=widths))
        variables = torch_keys.load_state_dict(
            network, state, torch_keys.make_resnet_renames(""), _TRAINING_HEADS, file
        )
        default_preprocessing = _RFS_CIFAR if benchmark == "cifar_fs" else _RFS_IMAGENET
        if benchmark == "tiered_imagenet":
            default_preprocessing = _convert_bgr_to_rgb(variables, default_preprocessing)
    model_preprocessing = dataclasses.replace(
        default_preprocessing.with_size(preprocessing.get("size", default_preprocessing.size)), **preprocessing
    )
    provenance = Provenance(
        benchmark,
        recipes.make_benchmark_config(benchmark).store.to_dict(),
        base_classes=benchmarks.get_base_classes(benchmark),
    )
    return Model(network, variables, model_preprocessing, provenance)


def _convert_bgr_to_rgb(variables: dict[str, Any], preprocessing: Preprocessing) -> Preprocessing:
    """RFS and SKD train on tieredImageNet's npz arrays as stored, blue first. This makes the network take RGB."""
    for layer in (variables["params"]["encoder"]["layer1_0"][name] for name in ("conv1", "shortcut")):
        layer["kernel"] = np.ascontiguousarray(layer["kernel"][:, :, ::-1])
    return dataclasses.replace(preprocessing, mean=preprocessing.mean[::-1], std=preprocessing.std[::-1])


def _read_state(path: Path) -> torch_keys.StateDict:
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give a .safetensors or .pth checkpoint.")
    state = read_safetensors(path) if path.suffix.lower() == ".safetensors" else _read_torch(path)
    return {key.removeprefix("module."): value for key, value in state.items()}


def _read_torch(path: Path) -> torch_keys.StateDict:
    try:
        import torch
    except ImportError as error:
        raise make_missing_extra_error("Reading a .pth file", "torch") from error
    try:
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            saved = torch.load(path, map_location="cpu", weights_only=True)
        state = next((saved[key] for key in ("params", "model", "state_dict") if key in saved), saved)
        return {key: tensor.detach().float().numpy() for key, tensor in state.items()}
    except Exception as error:  # the unpickler documents no closed list
        raise UserError(
            f"{path} is truncated, or holds more than weights, so PyTorch's weights-only loader refuses it "
            f"({type(error).__name__}). Download it again, or save its state_dict alone."
        ) from error
