"""Typed, range-checked settings: the fields of a config, and the hyperparameters of a classifier."""

import ast
import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from fsljax.errors import UserError, make_unknown_name_error

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclasses.dataclass(frozen=True)
class Range:
    """The closed interval `[low, high]` of a numeric field."""

    low: float = 0
    high: float = math.inf

    def __str__(self) -> str:
        return f"at least {self.low}" if self.high == math.inf else f"from {self.low} to {self.high}"


UNBOUNDED = Range(-math.inf)
NON_NEGATIVE = Range()
POSITIVE = Range(1e-4)
FRACTION = Range(0, 1)
COUNT = Range(1)
AUTO_YES_NO = ("auto", "yes", "no")


@dataclasses.dataclass(frozen=True)
class OnlyIf:
    """A condition under which a field has an effect: the field `key` has one of `values`, or without them is truthy."""

    key: str
    values: tuple[str, ...] = ()

    def is_satisfied(self, config_values: Mapping[str, Any]) -> bool:
        value = config_values[self.key]
        return value in self.values if self.values else bool(value)

    def __str__(self) -> str:
        return f"{self.key} is {' or '.join(self.values) or 'on'}"


@dataclasses.dataclass(frozen=True)
class Field:
    """The declaration of a config field.

    Attributes:
        default: A bool, int, float, str or non-empty tuple. Overrides are converted to its type.
        limits: The `Range` of a number, or the valid values of a string.
        only_if: The condition under which the field is read. Setting it otherwise is an error.
    """

    default: Any
    limits: Range | Collection[str] = NON_NEGATIVE
    only_if: OnlyIf | None = None

    def parse(self, name: str, value: Any) -> Any:
        """Convert `value`, which may be text, to the type of the default. `name` is for the error message."""
        try:
            return _convert_value(value, self.default)
        except (KeyError, ValueError, TypeError, SyntaxError, OverflowError) as error:
            raise UserError(f"{name} takes a value like {self.default!r}, not {value!r}.") from error

    def check(self, name: str, value: Any) -> None:
        """Raise `UserError` unless `value` is within the limits."""
        if not isinstance(self.limits, Range):
            if value not in self.limits:
                raise make_unknown_name_error(name, value, self.limits)
            return
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, int | float) and not (
                math.isfinite(item) and self.limits.low <= item <= self.limits.high
            ):
                raise UserError(f"{name} must be {self.limits}, not {value}.")


Fields = dict[str, Field]


def get_declared_fields(
    component: Callable[..., Any], prefix: str = "", limits: Range = NON_NEGATIVE, exclude: Collection[str] = ()
) -> Fields:
    """Return a field for each parameter of a function or dataclass whose default is a number, a string or a tuple.

    Args:
        component: The function or dataclass.
        prefix: Prepended to each parameter's name.
        limits: For parameters that are not annotated with `Literal[...]` or `Annotated[..., Range(...)]`.
        exclude: The names of parameters to omit.
    """
    fields = {}
    for name, parameter in inspect.signature(component).parameters.items():
        if name in exclude or not isinstance(parameter.default, int | float | str | tuple):
            continue
        annotation = parameter.annotation
        constraints: dict[str, Any] = {"limits": limits}
        if get_origin(annotation) is Annotated:
            annotation, *metadata = get_args(annotation)
            for item in metadata:
                constraints["only_if" if isinstance(item, OnlyIf) else "limits"] = item
        if get_origin(annotation) is Literal:
            constraints["limits"] = get_args(annotation)
        fields[prefix + name] = Field(parameter.default, **constraints)
    return fields


def _convert_value(value: Any, example: Any) -> Any:
    if isinstance(example, str):
        return str(value)
    if isinstance(example, bool):
        return _BOOLEANS[str(value).lower()]
    parsed = ast.literal_eval(value) if isinstance(value, str) else value
    if isinstance(example, tuple):
        items = parsed if isinstance(parsed, tuple | list) else [parsed]
        return tuple(_convert_value(item, example[0]) if example else item for item in items)
    converted = type(example)(parsed)
    if converted != parsed:
        raise ValueError(parsed)
    return converted
