"""A model or a classifier as a `jax.export` program, for any batch size."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np

from fsljax.export.base import ExportedFile, ExportFormat, Source, describe_input, make_image_function

_MLIR_BYTECODE_MAGIC = b"ML\xefR"


def serialize_program(source: Source) -> ExportedFile:
    """Exports a float32 program. The `fun_name` of a classifier's program is the JSON list of its classes.

    Raises:
        UserError: If the classifier is transductive.
    """
    function, preprocessing, classes = make_image_function(source)
    image_size = preprocessing.resize
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), image_size, image_size, 3), np.uint8)
    # The MLIR module takes the function's name, so the file itself records the filter and the JAX version.
    function.__name__ = f"resample_{preprocessing.resample}_jax_{jax.__version__}"
    # By default, accelerators round float32 operands to TF32 or bfloat16.
    with jax.default_matmul_precision("highest"):
        program = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(images)
    usage = [
        f"Run it with jax>={jax.__version__}: jax.export.deserialize(bytes).call(images)",
        describe_input(preprocessing),
    ]
    if classes is not None:
        program = dataclasses.replace(program, fun_name=json.dumps(classes))
        usage.append(
            f"It gives the probabilities of these classes, which are json.loads(program.fun_name): {program.fun_name}"
        )
    return ExportedFile(program.serialize(), usage)


def _is_program_file(path: Path) -> bool:
    content = bytearray(path.read_bytes())
    try:
        return jax.export.deserialize(content).mlir_module_serialized.startswith(_MLIR_BYTECODE_MAGIC)
    except Exception:  # flatbuffers does not validate its input, so any exception is possible
        return False


FORMAT = ExportFormat("exported program", serialize_program, _is_program_file)
