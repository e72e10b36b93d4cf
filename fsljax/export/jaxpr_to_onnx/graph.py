"""A builder of ONNX graphs."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET_VERSION = 18
_MAX_INITIALIZER_BYTES = 2**31 - 2**24  # protobuf's limit on a message, less a margin for the nodes


class ConversionError(Exception):
    """The function cannot be expressed as an ONNX graph."""


class Tensor(NamedTuple):
    """A value that depends on the graph's input."""

    name: str


Value = Tensor | np.ndarray


def make_int64_array(values: Any) -> np.ndarray:
    """Returns `values` in the type that ONNX takes for shapes, axes and indices."""
    return np.array(values, np.int64)


def make_value_info(tensor: Tensor, dtype: Any, shape: tuple[int | str, ...]) -> onnx.ValueInfoProto:
    """Declares an input or an output of a graph. A string in `shape` names a dynamic dimension."""
    return helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


class GraphBuilder:
    """Collects nodes in topological order, and stores each distinct constant once."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._constant_names: dict[tuple[Any, ...], str] = {}

    def add_node(self, operator: str, *inputs: Value, **attributes: Any) -> Tensor:
        """Adds a node with one output, and returns that output."""
        return self.add_multi_output_node(operator, 1, *inputs, **attributes)[0]

    def add_multi_output_node(self, operator: str, count: int, *inputs: Value, **attributes: Any) -> list[Tensor]:
        """Adds a node with `count` outputs, and returns them."""
        input_names = [value.name if isinstance(value, Tensor) else self._add_constant(value) for value in inputs]
        output_names = [f"{operator}_{len(self._nodes)}_{index}" for index in range(count)]
        self._nodes.append(helper.make_node(operator, input_names, output_names, **attributes))
        return [Tensor(name) for name in output_names]

    def build(self, name: str, input_info: onnx.ValueInfoProto, output_info: onnx.ValueInfoProto) -> onnx.GraphProto:
        """Returns the graph of the nodes and constants that the output depends on.

        Raises:
            ConversionError: If the constants do not fit in one ONNX file.
        """
        live_names = {output_info.name}
        live_nodes = []
        for node in reversed(self._nodes):
            if live_names.intersection(node.output):
                live_names.update(node.input)
                live_nodes.append(node)
        constants = {key: array for key, array in self._constants.items() if key in live_names}
        byte_count = sum(array.nbytes for array in constants.values())
        if byte_count > _MAX_INITIALIZER_BYTES:
            raise ConversionError(f"its weights take {byte_count / 2**30:.2f} GiB, and one ONNX file holds under 2 GiB")
        initializers = [numpy_helper.from_array(array, key) for key, array in constants.items()]
        return helper.make_graph(live_nodes[::-1], name, [input_info], [output_info], initializers)

    def _add_constant(self, array: np.ndarray) -> str:
        key = (array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest())
        name = self._constant_names.setdefault(key, f"constant_{len(self._constant_names)}")
        self._constants.setdefault(name, array)
        return name
