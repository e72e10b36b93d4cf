"""Conversion between a PyTorch state dictionary and a network's Flax variables."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from fsljax.errors import UserError, format_truncated_list

StateDict = dict[str, np.ndarray]
# (pattern, replacement) pairs for `re.sub`. Applied in order, they map a variable's dotted path to its PyTorch key.
# The key may end in a subscript: `[i]` if the variable is the i-th of equal parts along the tensor's first axis, as in
# a fused query-key-value projection, or `[None]` if the variable has an extra leading axis.
Renames = Sequence[tuple[str, str]]

_BATCH_NORM_KEYS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}
_MAX_LISTED_KEY_COUNT = 20
_NEW_AXIS = "None"
_IMAGES_SPEC = jax.ShapeDtypeStruct((1, 64, 64, 3), np.float32)


def make_conv_norm_renames(flax_pattern: str, conv_prefix: str, norm_prefix: str) -> Renames:
    """Return the renames for a `ConvNorm`, which PyTorch stores as two layers.

    Args:
        flax_pattern: A regular expression that matches the layer's dotted path.
        conv_prefix: The name of the PyTorch convolution. It may refer to the groups of `flax_pattern`.
        norm_prefix: The name of the PyTorch batch norm, likewise.
    """
    renames = [(rf"^{flax_pattern}\.kernel$", f"{conv_prefix}.weight")]
    for flax_name, torch_name in _BATCH_NORM_KEYS.items():
        renames.append((rf"^{flax_pattern}\.{flax_name}$", f"{norm_prefix}.{torch_name}"))
    return renames


def make_resnet_renames(prefix: str) -> Renames:
    """Return the renames for a ResNet encoder with torchvision's key names, each preceded by `prefix`."""
    flax_block = r"encoder\.layer(\d)_(\d)"
    torch_block = rf"{prefix}layer\1.\2"
    return [
        *make_conv_norm_renames(rf"{flax_block}\.conv(\d)", rf"{torch_block}.conv\3", rf"{torch_block}.bn\3"),
        *make_conv_norm_renames(
            rf"{flax_block}\.shortcut", f"{torch_block}.downsample.0", f"{torch_block}.downsample.1"
        ),
        *make_conv_norm_renames(r"encoder\.conv1", f"{prefix}conv1", f"{prefix}bn1"),
    ]


def load_state_dict(
    network: nn.Module,
    state: StateDict,
    renames: Renames,
    ignored_pattern: str,
    source: object,
    input_spec: jax.ShapeDtypeStruct = _IMAGES_SPEC,
) -> dict[str, Any]:
    """Build the variables of `network` from a PyTorch state dictionary.

    Args:
        network: The module whose variables to build.
        state: Arrays by PyTorch key.
        renames: The mapping from a variable's dotted path, without its collection, to its key in `state`.
        ignored_pattern: A regular expression for the keys of `state` that may remain unused.
        source: The file or model name to show in error messages.
        input_spec: The shape and dtype of an input that `network` accepts.

    Returns:
        Flax variables, as float32 NumPy arrays.

    Raises:
        UserError: If a key is missing or unexpected, or if an array has the wrong shape or non-finite values.
    """
    rng_spec = jax.ShapeDtypeStruct((2,), np.uint32)
    expected = flatten_dict(jax.eval_shape(network.init, rng_spec, input_spec))
    locations = {path: _locate_variable(path, renames) for path in expected}
    part_counts = Counter(key for key, _ in locations.values())
    _check_keys(state, part_counts.keys(), ignored_pattern, source)

    def convert_variable(path: tuple[str, ...]) -> np.ndarray:
        key, subscript = locations[path]
        value = np.asarray(state[key], np.float32)
        if subscript == _NEW_AXIS:
            value = value[None]
        elif subscript:
            value = np.array_split(value, part_counts[key])[int(subscript)]
        value = _convert_layout(value, path[-1])
        if value.shape != expected[path].shape:
            raise UserError(
                f"Cannot load {source}: {key} has shape {list(state[key].shape)}, which is {list(value.shape)} in "
                f"Flax's layout, but the architecture requires {list(expected[path].shape)}."
            )
        if not np.isfinite(value).all():
            raise UserError(f"Cannot load {source}: {key} contains NaN or infinite values. Use another checkpoint.")
        return np.ascontiguousarray(value)

    with ThreadPoolExecutor() as executor:  # NumPy releases the GIL while it transposes
        return unflatten_dict(dict(zip(expected, executor.map(convert_variable, expected), strict=True)))


def build_state_dict(variables: dict[str, Any], renames: Renames) -> StateDict:
    """Invert `load_state_dict`, for networks with dense and 2-D convolutional layers.

    Args:
        variables: Flax collections.
        renames: The mapping from a variable's dotted path, without its collection, to its PyTorch key.

    Returns:
        New, contiguous float32 arrays by PyTorch key.
    """
    parts: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for path, variable in flatten_dict(variables).items():
        key, subscript = _locate_variable(path, renames)
        value = np.asarray(variable, np.float32)
        if path[-1] == "kernel":
            value = np.moveaxis(value, (-1, -2), (0, 1))
        parts[key][subscript] = value[0] if subscript == _NEW_AXIS else value
    return {
        key: np.ascontiguousarray(np.concatenate([values[subscript] for subscript in sorted(values)]))
        for key, values in parts.items()
    }


def _check_keys(state: StateDict, expected_keys: Collection[str], ignored_pattern: str, source: object) -> None:
    ignored = re.compile(rf".*num_batches_tracked|{ignored_pattern}")
    missing = [key for key in expected_keys if key not in state]
    unexpected = [key for key in state if key not in expected_keys and not ignored.fullmatch(key)]
    problems = []
    if missing:
        problems.append(f"missing keys: {format_truncated_list(missing, _MAX_LISTED_KEY_COUNT)}")
    if unexpected:
        problems.append(f"unexpected keys: {format_truncated_list(unexpected, _MAX_LISTED_KEY_COUNT)}")
    if problems:
        raise UserError(f"The weights in {source} do not match the architecture; {'; '.join(problems)}.")


def _locate_variable(path: tuple[str, ...], renames: Renames) -> tuple[str, str]:
    """Return the PyTorch key of the variable at `path`, and its subscript or ""."""
    name = ".".join(path[1:])
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    key, _, subscript = name.removesuffix("]").partition("[")
    return key, subscript


def _convert_layout(value: np.ndarray, leaf_name: str) -> np.ndarray:
    """Transpose a kernel from PyTorch's `[out, in, ...]` to Flax's `[..., in, out]`. Other arrays are unchanged."""
    if leaf_name != "kernel" or value.ndim < 2:
        return value
    if value.ndim == 5:  # RENet's 3-D kernels have size 1 along one spatial axis
        value = value[:, :, 0] if value.shape[2] == 1 else value[..., 0]
    return np.moveaxis(value, (0, 1), (-1, -2))
