"""Run-time checks of array arguments against their jaxtyping annotations."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jaxtyping import AbstractArray, jaxtyped

from fsljax.errors import UserError

P = ParamSpec("P")
T = TypeVar("T")


def check_shapes(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` to raise `UserError` if an array argument has the wrong shape or dtype.

    A named axis must have the same size in every argument. Under `jax.jit`, the check runs only during tracing.
    """
    signature = inspect.signature(function)
    # `Any` accepts NumPy arrays as well as JAX arrays and tracers.
    expected_types = {
        name: parameter.annotation.dtype[Any, parameter.annotation.dim_str]  # type: ignore[attr-defined]
        for name, parameter in signature.parameters.items()
        if inspect.isclass(parameter.annotation) and issubclass(parameter.annotation, AbstractArray)
    }

    @functools.wraps(function)
    def checked_function(*args: P.args, **kwargs: P.kwargs) -> T:
        arguments = signature.bind(*args, **kwargs).arguments
        arrays = {name: value for name, value in arguments.items() if name in expected_types}
        with jaxtyped("context"):
            for name, value in arrays.items():
                # A Python number is a valid scalar.
                if not (isinstance(value, expected_types[name]) or _is_scalar_argument(value, expected_types[name])):
                    raise UserError(_format_mismatch(function, name, expected_types[name], arrays))
        return function(*args, **kwargs)

    return checked_function


def _is_scalar_argument(value: Any, expected_type: Any) -> bool:
    return isinstance(value, int | float) and not expected_type.dim_str


def _format_mismatch(function: Callable[..., Any], name: str, expected_type: Any, arrays: dict[str, Any]) -> str:
    expected = f"{expected_type.dtype.__name__}[{', '.join(expected_type.dim_str.split())}]"
    actual = ", ".join(f"{key}={_format_array(value)}" for key, value in arrays.items())
    return f"{function.__qualname__}: {name} must be {expected}. Got {actual}."


def _format_array(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else type(value).__name__
