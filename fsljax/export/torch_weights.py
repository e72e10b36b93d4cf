"""A backbone's weights as a safetensors file, under the keys of the PyTorch library that defines it."""

from pathlib import Path

import safetensors
import safetensors.numpy

from fsljax.backbones import Backbone, ResNet12, ViT
from fsljax.errors import UserError
from fsljax.export.base import ExportedFile, ExportFormat, Source
from fsljax.model import Model
from fsljax.prediction.predictor import Predictor
from fsljax.pretrained.exporting import export_state_dict
from fsljax.serialization.model_file import compute_checksum

_CHECKSUM_KEY = "fsljax_checksum"


def serialize_weights(source: Source) -> ExportedFile:
    """Exports the backbone of a model, or of a classifier's model, which may be fine-tuned.

    Raises:
        UserError: If `source` is an ensemble, or its backbone has no PyTorch counterpart.
    """
    model = source.model if isinstance(source, Predictor) else source
    if not isinstance(model, Model):
        raise UserError(
            "A .safetensors file holds one backbone, and this classifier combines several models, or a model and "
            "class names. Pass one of its models as --model, or use the suffix .onnx or .jax."
        )
    state_dict = export_state_dict(model)
    metadata = {"format": "pt", _CHECKSUM_KEY: str(compute_checksum(state_dict))}  # transformers reads "format"
    preprocessing = model.preprocessing
    usage = [
        "It holds the backbone's weights, without a head, a feature transform or a classifier.",
        _describe_loading(model.network.encoder),
        f"Resize RGB images to {preprocessing.resize} x {preprocessing.resize} with the {preprocessing.resample} "
        f"filter, crop the central {preprocessing.size} x {preprocessing.size}, divide by 255, and normalise with "
        f"mean={list(preprocessing.mean)} and std={list(preprocessing.std)}.",
    ]
    return ExportedFile(safetensors.numpy.save(state_dict, metadata), usage)


def _describe_loading(backbone: Backbone) -> str:
    if getattr(backbone, "key_layout", None) != "transformers":
        module = "RFS's resnet12" if isinstance(backbone, ResNet12) else "timm's model of this architecture"
        return f"To load it into {module}, with no classifier: model.load_state_dict(safetensors.torch.load_file(path))"
    match backbone:
        case ViT(attention_pool=True):
            call = "SiglipVisionModel.from_pretrained(directory)"
        case ViT(layer_scale=False):
            call = "ViTModel.from_pretrained(directory, add_pooling_layer=False)"
        case _:
            call = "AutoModel.from_pretrained(directory)"
    return (
        "To load it, put it in a new directory as model.safetensors, beside a copy of the original model's "
        f"config.json: transformers.{call}"
    )


def _is_own_weights_file(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "np") as file:
            checksum = (file.metadata() or {}).get(_CHECKSUM_KEY)
        return checksum is not None and checksum == str(compute_checksum(safetensors.numpy.load_file(path)))
    except (safetensors.SafetensorError, TypeError):  # TypeError: NumPy lacks a tensor's dtype
        return False


FORMAT = ExportFormat("PyTorch export", serialize_weights, _is_own_weights_file)
