"""A model or a classifier as one ONNX file, for any batch size. This module requires the `onnx` extra."""

import dataclasses
import json
import zlib
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from jaxtyping import UInt8
from onnx import helper

from fsljax.errors import UserError
from fsljax.export.base import ExportedFile, ExportFormat, Source, describe_input, make_image_function
from fsljax.export.jaxpr_to_onnx.graph import OPSET_VERSION, ConversionError, Tensor, make_value_info
from fsljax.export.jaxpr_to_onnx.interpreter import convert_function
from fsljax.prediction.image_functions import ImageFunction

_INPUT_NAME = "images"
_CHECKSUM_KEY = "fsljax_checksum"
# The largest accepted difference from JAX, relative to the largest output. A signed square root amplifies the rounding
# error of a feature near 0.
_RELATIVE_TOLERANCE = 5e-3
_FATAL_LOG_SEVERITY = 4


def serialize_onnx(source: Source) -> ExportedFile:
    """Converts `source` to a float32 ONNX model, and checks it against JAX in ONNX Runtime.

    Raises:
        UserError: If the classifier is transductive, `source` cannot be converted, or the check fails.
    """
    image_function = make_image_function(source)
    _, preprocessing, classes = image_function
    output_name = "features" if classes is None else "probabilities"
    try:
        content = _build_model(image_function, output_name).SerializeToString()
        difference = _verify_model(content, image_function)
    except ConversionError as error:
        raise UserError(f"Cannot export to ONNX: {error}. Nothing was written. Use the suffix .jax.") from error
    usage = [
        f'Run it with onnxruntime.InferenceSession(path).run(["{output_name}"], {{"{_INPUT_NAME}": images}})',
        describe_input(preprocessing),
        f"On test images, its {output_name} in ONNX Runtime differ from those in JAX by at most {difference:.1e}.",
    ]
    if classes is not None:
        usage.append(f'Its classes are the JSON list under the metadata key "classes": {json.dumps(classes)}')
    return ExportedFile(content, usage)


def _build_model(image_function: ImageFunction, output_name: str) -> onnx.ModelProto:
    """Converts the function for one image, whose shapes are all static, and scans it over the batch."""
    function, preprocessing, classes = image_function
    image_shape = (preprocessing.resize, preprocessing.resize, 3)
    body = convert_function(lambda image: function(image[None])[0], jax.ShapeDtypeStruct(image_shape, np.uint8))
    output_shape = [dimension.dim_value for dimension in body.output[0].type.tensor_type.shape.dim]
    graph = helper.make_graph(
        [helper.make_node("Scan", [_INPUT_NAME], [output_name], body=body, num_scan_inputs=1)],
        "fsljax",
        [make_value_info(Tensor(_INPUT_NAME), np.uint8, ("batch", *image_shape))],
        [make_value_info(Tensor(output_name), np.float32, ("batch", *output_shape))],
    )
    model = helper.make_model_gen_version(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET_VERSION)],
        producer_name="fsljax",
    )
    metadata = {"preprocessing": json.dumps(dataclasses.asdict(preprocessing))}
    if classes is not None:
        metadata["classes"] = json.dumps(classes)
    helper.set_model_props(model, metadata)
    model.metadata_props.add(key=_CHECKSUM_KEY, value=_compute_checksum(model))
    return model


def _make_test_images(image_size: int) -> UInt8[np.ndarray, "2 size size 3"]:
    """Returns two asymmetric images: random colour gradients with noise."""
    rng = np.random.default_rng(0)
    coordinates = np.stack(np.meshgrid(*[np.linspace(-1, 1, image_size)] * 2), axis=-1)
    gradients = coordinates @ rng.uniform(-80, 80, (2, 1, 2, 3))
    return rng.normal(128 + gradients, 20).clip(0, 255).astype(np.uint8)


def _verify_model(content: bytes, image_function: ImageFunction) -> float:
    """Returns the largest absolute difference between the outputs of ONNX Runtime and JAX on test images.

    Raises:
        ConversionError: If ONNX Runtime rejects the model, or the difference exceeds the tolerance.
    """
    images = _make_test_images(image_function.preprocessing.resize)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_LOG_SEVERITY
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        (actual,) = session.run(None, {_INPUT_NAME: images})
    except Exception as error:  # ONNX Runtime's exceptions have no other common base class
        raise ConversionError(f"ONNX Runtime rejects the converted graph ({error})") from error
    del session  # frees its copy of the weights
    with jax.default_matmul_precision("highest"):
        expected = np.asarray(jax.jit(image_function.function)(images))
    difference = float(np.abs(actual - expected).max())
    tolerance = _RELATIVE_TOLERANCE * np.abs(expected).max()
    if not difference <= tolerance:  # NaN fails too
        raise ConversionError(
            f"the outputs of ONNX Runtime and JAX differ by {difference:.1e}, and the tolerance is {tolerance:.1e}"
        )
    return difference


def _compute_checksum(model: onnx.ModelProto) -> str:
    """Returns a CRC-32 of the graph and the other metadata."""
    parts = [model.graph, *(entry for entry in model.metadata_props if entry.key != _CHECKSUM_KEY)]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part.SerializeToString(), checksum)
    return str(checksum)


def _is_own_onnx_file(path: Path) -> bool:
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        return False
    return {entry.key: entry.value for entry in model.metadata_props}.get(_CHECKSUM_KEY) == _compute_checksum(model)


FORMAT = ExportFormat("ONNX model", serialize_onnx, _is_own_onnx_file)
