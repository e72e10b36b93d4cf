"""The ONNX nodes for each JAX primitive.

A rule takes the builder, the equation and its operands, of which at least one is a `Tensor`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from onnx import helper

from fsljax.export.jaxpr_to_onnx.graph import ConversionError, GraphBuilder, Tensor, Value, make_int64_array

Rule = Callable[..., Value | Sequence[Value]]

_ELEMENTWISE_OPERATORS = {
    **{name: name.title() for name in ("abs", "add", "ceil", "cos", "div", "erf", "exp", "floor", "log", "max")},
    **{name: name.title() for name in ("min", "mul", "neg", "sign", "sin", "sqrt", "sub", "tanh", "and", "not", "or")},
    "add_any": "Add",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "logistic": "Sigmoid",
    "lt": "Less",
    "pow": "Pow",
}
_REDUCTION_OPERATORS = {"reduce_max": "ReduceMax", "reduce_min": "ReduceMin", "reduce_sum": "ReduceSum"}


def _get_input_type(equation: JaxprEqn, index: int = 0) -> Any:
    return equation.invars[index].aval


def _get_output_type(equation: JaxprEqn, index: int = 0) -> Any:
    return equation.outvars[index].aval


def _make_scalar(equation: JaxprEqn, value: float) -> np.ndarray:
    return np.array(value, _get_output_type(equation).dtype)


def _check_supported(equation: JaxprEqn, is_supported: bool, variant: str) -> None:
    if not is_supported:
        raise ConversionError(f"it uses the JAX primitive {equation.primitive.name!r} with {variant}")


def _reshape(builder: GraphBuilder, x: Value, shape: Sequence[int]) -> Value:
    if isinstance(x, np.ndarray):
        return x.reshape(shape)
    return builder.add_node("Reshape", x, make_int64_array(shape), allowzero=1)


def _transpose(builder: GraphBuilder, x: Value, permutation: Sequence[int]) -> Value:
    if isinstance(x, np.ndarray):
        return x.transpose(permutation)
    if list(permutation) == sorted(permutation):
        return x
    return builder.add_node("Transpose", x, perm=[int(axis) for axis in permutation])


def _cast(builder: GraphBuilder, x: Value, dtype: Any) -> Tensor:
    return builder.add_node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _convert_elementwise(operator: str, builder: GraphBuilder, equation: JaxprEqn, *operands: Value) -> Value:
    return builder.add_node(operator, *operands)


def _convert_reduction(operator: str, builder: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    return builder.add_node(operator, x, make_int64_array(equation.params["axes"]), keepdims=0, noop_with_empty_axes=1)


def _convert_index_reduction(operator: str, builder: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    indices = builder.add_node(operator, x, axis=equation.params["axes"][0], keepdims=0)
    return _cast(builder, indices, _get_output_type(equation).dtype)


def _convert_top_k(builder: GraphBuilder, equation: JaxprEqn, x: Value) -> list[Value]:
    count = make_int64_array([equation.params["k"]])
    values, indices = builder.add_multi_output_node("TopK", 2, x, count, axis=equation.params["axis"])
    return [values, _cast(builder, indices, _get_output_type(equation, 1).dtype)]


def _convert_round(builder: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    is_half_to_even = equation.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
    _check_supported(equation, is_half_to_even, "ties rounded away from zero")
    return builder.add_node("Round", x)


def _convert_select(builder: GraphBuilder, equation: JaxprEqn, condition: Value, *cases: Value) -> Value:
    _check_supported(equation, _get_input_type(equation).dtype == bool, "an integer selector")
    if isinstance(condition, np.ndarray) and condition.all() == condition.any():
        return cases[int(condition.all())]
    return builder.add_node("Where", condition, cases[1], cases[0])


def _convert_reshape(builder: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    x = _transpose(builder, x, equation.params["dimensions"] or ())
    return _reshape(builder, x, _get_output_type(equation).shape)


def _convert_broadcast(builder: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    shape = _get_output_type(equation).shape
    sizes = dict(zip(equation.params["broadcast_dimensions"], _get_input_type(equation).shape, strict=True))
    aligned_shape = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    x = _reshape(builder, x, aligned_shape)
    return x if aligned_shape == shape else builder.add_node("Expand", x, make_int64_array(shape))


def _convert_slice(builder: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    starts, stops, strides = (equation.params[name] for name in ("start_indices", "limit_indices", "strides"))
    rank = len(starts)
    return builder.add_node("Slice", x, *map(make_int64_array, (starts, stops, range(rank), strides or [1] * rank)))


def _convert_reverse(builder: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    axes = equation.params["dimensions"]
    stops = [-1 - _get_input_type(equation).shape[axis] for axis in axes]
    return builder.add_node("Slice", x, *map(make_int64_array, ([-1] * len(axes), stops, axes, [-1] * len(axes))))


def _convert_indexing(builder: GraphBuilder, equation: JaxprEqn, x: Value, *indices: Value) -> Value:
    """Applies the primitive to the flat positions of `x`, and gathers the elements at the resulting positions."""
    _check_supported(equation, all(isinstance(index, np.ndarray) for index in indices), "data-dependent indices")
    input_type = _get_input_type(equation)
    params = equation.params | ({"fill_value": -1} if "fill_value" in equation.params else {})
    flat_positions = np.arange(input_type.size, dtype=np.int32).reshape(input_type.shape)
    positions = np.asarray(equation.primitive.bind(flat_positions, *indices, **params))
    _check_supported(equation, bool((positions >= 0).all()), "out-of-bounds indices")
    return builder.add_node("Gather", _reshape(builder, x, [input_type.size]), positions)


def _convert_stack(builder: GraphBuilder, equation: JaxprEqn, *operands: Value) -> Value:
    axis = equation.params["axis"]
    expanded_operands = [builder.add_node("Unsqueeze", x, make_int64_array([axis])) for x in operands]
    return builder.add_node("Concat", *expanded_operands, axis=axis)


def _convert_unstack(builder: GraphBuilder, equation: JaxprEqn, x: Value) -> list[Value]:
    axis = equation.params["axis"]
    return [builder.add_node("Gather", x, make_int64_array(index), axis=axis) for index in range(len(equation.outvars))]


def _convert_split(builder: GraphBuilder, equation: JaxprEqn, x: Value) -> list[Tensor]:
    sizes = equation.params["sizes"]
    return builder.add_multi_output_node("Split", len(sizes), x, make_int64_array(sizes), axis=equation.params["axis"])


def _convert_pad(builder: GraphBuilder, equation: JaxprEqn, x: Value, fill_value: Value) -> Value:
    before, after, interior = zip(*equation.params["padding_config"], strict=True)
    _check_supported(equation, not any(interior), "interior padding")
    return builder.add_node("Pad", x, make_int64_array(before + after), fill_value)


def _convert_dot(builder: GraphBuilder, equation: JaxprEqn, left: Value, right: Value) -> Value:
    """Multiplies `[*batch, free, contracted]` by `[*batch, contracted, free]`."""
    contracted_axes, batch_axes = equation.params["dimension_numbers"]
    matrices = []
    for index, x in enumerate((left, right)):
        shape = _get_input_type(equation, index).shape
        batch, contracted = batch_axes[index], contracted_axes[index]
        free = [axis for axis in range(len(shape)) if axis not in (*batch, *contracted)]
        rows, columns = (contracted, free) if index else (free, contracted)
        matrix_shape = [math.prod(shape[axis] for axis in axes) for axes in (rows, columns)]
        x = _transpose(builder, x, [*batch, *rows, *columns])
        matrices.append(_reshape(builder, x, [*(shape[axis] for axis in batch), *matrix_shape]))
    return _reshape(builder, builder.add_node("MatMul", *matrices), _get_output_type(equation).shape)


def _flatten_padding(padding: Sequence[tuple[int, int]]) -> list[int]:
    """Returns the padding before each axis, then the padding after each axis."""
    return [int(size) for sizes in zip(*padding, strict=True) for size in sizes]


def _convert_convolution(builder: GraphBuilder, equation: JaxprEqn, x: Value, kernel: Value) -> Value:
    params = equation.params
    _check_supported(equation, {*params["lhs_dilation"], params["batch_group_count"]} == {1}, "input dilation")
    input_axes, kernel_axes, output_axes = params["dimension_numbers"]  # each permutes its array to channels first
    y = builder.add_node(
        "Conv",
        _transpose(builder, x, input_axes),
        _transpose(builder, kernel, kernel_axes),
        strides=params["window_strides"],
        pads=_flatten_padding(params["padding"]),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return _transpose(builder, y, np.argsort(output_axes).tolist())


def _convert_pooling(operator: str, builder: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    params = equation.params
    window, strides, padding = params["window_dimensions"], params["window_strides"], params["padding"]
    is_spatial = len(window) == 4 and all((window[i], strides[i], *padding[i]) == (1, 1, 0, 0) for i in (0, 3))
    _check_supported(equation, is_spatial, "a window over other axes than the height and width of NHWC")
    _check_supported(equation, {*params["base_dilation"], *params["window_dilation"]} == {1}, "dilation")
    attributes = {"kernel_shape": window[1:3], "strides": strides[1:3], "pads": _flatten_padding(padding[1:3])}
    x = _transpose(builder, x, (0, 3, 1, 2))
    if operator == "MaxPool":
        y = builder.add_node(operator, x, **attributes)
    else:
        means = builder.add_node(operator, x, count_include_pad=1, **attributes)
        y = builder.add_node("Mul", means, _make_scalar(equation, math.prod(window)))
    return _transpose(builder, y, (0, 2, 3, 1))


RULES: dict[str, Rule] = {
    **{name: functools.partial(_convert_elementwise, operator) for name, operator in _ELEMENTWISE_OPERATORS.items()},
    **{name: functools.partial(_convert_reduction, operator) for name, operator in _REDUCTION_OPERATORS.items()},
    "argmax": functools.partial(_convert_index_reduction, "ArgMax"),
    "argmin": functools.partial(_convert_index_reduction, "ArgMin"),
    "broadcast_in_dim": _convert_broadcast,
    "clamp": lambda builder, _, low, x, high: builder.add_node("Min", builder.add_node("Max", x, low), high),
    "concatenate": lambda builder, equation, *xs: builder.add_node("Concat", *xs, axis=equation.params["dimension"]),
    "conv_general_dilated": _convert_convolution,
    "convert_element_type": lambda builder, equation, x: _cast(builder, x, equation.params["new_dtype"]),
    "dot_general": _convert_dot,
    "dynamic_slice": _convert_indexing,
    "erfc": lambda builder, equation, x: builder.add_node("Sub", _make_scalar(equation, 1), builder.add_node("Erf", x)),
    "gather": _convert_indexing,
    "integer_pow": lambda builder, equation, x: builder.add_node(
        "Pow", x, _make_scalar(equation, equation.params["y"])
    ),
    "is_finite": lambda builder, _, x: builder.add_node("Less", builder.add_node("Abs", x), np.array(np.inf, "f")),
    "log1p": lambda builder, equation, x: builder.add_node(
        "Log", builder.add_node("Add", x, _make_scalar(equation, 1))
    ),
    "ne": lambda builder, _, x, y: builder.add_node("Not", builder.add_node("Equal", x, y)),
    "pad": _convert_pad,
    "reduce_window_max": functools.partial(_convert_pooling, "MaxPool"),
    "reduce_window_sum": functools.partial(_convert_pooling, "AveragePool"),
    "reshape": _convert_reshape,
    "rev": _convert_reverse,
    "round": _convert_round,
    "rsqrt": lambda builder, _, x: builder.add_node("Reciprocal", builder.add_node("Sqrt", x)),
    "select_n": _convert_select,
    "slice": _convert_slice,
    "split": _convert_split,
    "square": lambda builder, _, x: builder.add_node("Mul", x, x),
    "squeeze": lambda builder, equation, x: _reshape(builder, x, _get_output_type(equation).shape),
    "stack": _convert_stack,
    "tile": lambda builder, equation, x: builder.add_node("Tile", x, make_int64_array(equation.params["reps"])),
    "top_k": _convert_top_k,
    "transpose": lambda builder, equation, x: _transpose(builder, x, equation.params["permutation"]),
    "unstack": _convert_unstack,
}
