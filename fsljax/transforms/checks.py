"""Validation of the static arguments of transforms and samplers."""

import numbers

import jax

from fsljax.errors import UserError


def check_static(name: str, value: object) -> None:
    """Raise `UserError` if the argument `name` is traced, as it is under `jax.jit` unless it is marked static."""
    if isinstance(value, jax.core.Tracer):
        raise UserError(f"{name} must be static, but is a traced value. List it in static_argnames of jax.jit.")


def check_static_int(name: str, value: object, minimum: int) -> None:
    """Raise `UserError` unless the argument `name` is a static integer of at least `minimum`."""
    check_static(name, value)
    if not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise UserError(f"{name} must be an int of at least {minimum}, not {value!r}.")
