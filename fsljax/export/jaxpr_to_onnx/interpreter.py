"""Partially evaluates a jaxpr: equations on constants are computed, and the others become ONNX nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import JaxprEqn, Literal

from fsljax.export.jaxpr_to_onnx.graph import ConversionError, GraphBuilder, Tensor, Value, make_value_info
from fsljax.export.jaxpr_to_onnx.rules import RULES

# The primitives that call a nested jaxpr, and the parameter that holds it.
_CALL_PARAMETERS = {
    **dict.fromkeys(("jit", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
_IDENTITY_PRIMITIVES = ("copy", "device_put", "name", "optimization_barrier", "sharding_constraint", "stop_gradient")


def convert_function(function: Callable[[Any], Any], argument: jax.ShapeDtypeStruct) -> onnx.GraphProto:
    """Converts a function from one array to one array.

    Args:
        function: A pure JAX function. The arrays that it closes over become initializers.
        argument: The static shape and the dtype of its argument.

    Returns:
        A graph for `OPSET_VERSION`, without control flow.

    Raises:
        ConversionError: If the function applies an unsupported primitive to its argument, or is too large.
    """
    # `disable_jit` unrolls `lax.scan`. The highest precision disables Winograd's algorithm.
    with jax.default_matmul_precision("highest"):
        with jax.disable_jit():
            jaxpr = jax.make_jaxpr(function)(argument)
        builder = GraphBuilder()
        input_tensor = Tensor("argument")
        (result,) = _evaluate_jaxpr(builder, jaxpr, [input_tensor])
    (result_type,) = jaxpr.out_avals
    return builder.build(
        "function",
        make_value_info(input_tensor, argument.dtype, argument.shape),
        make_value_info(builder.add_node("Identity", result), result_type.dtype, result_type.shape),
    )


def _evaluate_jaxpr(builder: GraphBuilder, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
    """Evaluates an open or a closed jaxpr."""
    constants = [np.asarray(constant) for constant in getattr(jaxpr, "consts", ())]
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values: dict[Any, Value] = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def get_value(atom: Any) -> Value:
        dtype = atom.aval.dtype
        return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _evaluate_equation(builder, equation, [get_value(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [get_value(atom) for atom in jaxpr.outvars]


def _evaluate_equation(builder: GraphBuilder, equation: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
    name = equation.primitive.name
    if name in _IDENTITY_PRIMITIVES:
        return operands
    if name in _CALL_PARAMETERS:
        return _evaluate_jaxpr(builder, equation.params[_CALL_PARAMETERS[name]], operands)
    if name == "platform_index":
        platforms = equation.params["platforms"]
        return [np.array(platforms.index(None) if None in platforms else 0, np.int32)]  # None is the default branch
    if name == "cond" and isinstance(operands[0], np.ndarray):
        return _evaluate_jaxpr(builder, equation.params["branches"][int(operands[0])], operands[1:])

    if all(isinstance(operand, np.ndarray) for operand in operands):
        results = jax.device_get(equation.primitive.bind(*operands, **equation.params))
    elif name in RULES:
        results = RULES[name](builder, equation, *operands)
    else:
        raise ConversionError(f"it uses the JAX primitive {name!r}, which has no conversion rule")
    return results if equation.primitive.multiple_results else [results]
