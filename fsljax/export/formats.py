"""Selects the export format by the output's suffix, and checks that the output may be written."""

import mimetypes
from pathlib import Path

from fsljax import files
from fsljax.errors import UserError, make_missing_extra_error
from fsljax.export import jax_program, torch_weights
from fsljax.export.base import ExportFormat
from fsljax.prediction import overwrite
from fsljax.serialization import model_file

# Model and array formats, which `mimetypes` does not list.
_OTHER_SUFFIXES = (
    *(".ort", ".pt", ".pth", ".pt2", ".pte", ".ptl", ".torchscript", ".ckpt", ".gguf"),
    *(".tflite", ".lite", ".litert", ".pb", ".h5", ".hdf5", ".keras", ".mlmodel", ".mlpackage", ".engine", ".trt"),
    *(".plan", ".mlir", ".npy", ".npz", ".pkl", ".pickle", ".joblib", ".msgpack", ".fsl", ".webp", ".yaml"),
)


def select_format(path: files.PathLike) -> ExportFormat:
    """Returns the format that the suffix of `path` names, in any letter case. An unknown suffix means `jax.export`.

    Raises:
        UserError: If the suffix names an unsupported format, or the format's extra is not installed.
    """
    suffix = Path(path).suffix.lower()
    if suffix == ".onnx":
        try:
            from fsljax.export import onnx_model
        except ModuleNotFoundError as error:
            raise make_missing_extra_error("Exporting to ONNX", "onnx") from error
        return onnx_model.FORMAT
    if suffix == ".safetensors":
        return torch_weights.FORMAT
    media_type, compression = mimetypes.MimeTypes().guess_type(f"program{suffix}")
    if suffix in _OTHER_SUFFIXES or compression or media_type not in (None, "application/octet-stream"):
        raise UserError(
            f"Cannot write --out={path}: {suffix} names another format than export writes. Use the suffix .onnx, "
            ".safetensors (PyTorch weights) or .jax."
        )
    return jax_program.FORMAT


def check_export_path(path: files.PathLike, export_format: ExportFormat) -> None:
    """Checks that a file in `export_format` may be written to `path`.

    Raises:
        UserError: If `path` holds anything but an earlier export in that format.
    """
    target = files.resolve_path(path)
    # An earlier export is replaced even beside a config.json, where `check_output` would take it for a hub model.
    if target.is_file() and export_format.is_own_file(target):
        return
    model_file.check_output(path)
    overwrite.check_replaceable(path, export_format.kind, export_format.is_own_file, f"Cannot write --out={path}")
