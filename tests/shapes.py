"""Checks a function call against the array shapes in its annotations."""

import inspect
import typing

from jaxtyping import AbstractArray, jaxtyped


def _assert_matches_annotation(value, annotation, name):
    if typing.get_origin(annotation) is tuple:
        for item, item_annotation in zip(value, typing.get_args(annotation), strict=True):
            _assert_matches_annotation(item, item_annotation, name)
    elif hasattr(annotation, "_fields"):
        for field in annotation._fields:
            _assert_matches_annotation(getattr(value, field), annotation.__annotations__[field], f"{name}.{field}")
    elif inspect.isclass(annotation) and issubclass(annotation, AbstractArray):
        assert isinstance(value, annotation), f"{name} is {value.dtype}{list(value.shape)}, not {annotation.__name__}"


def call_with_shape_checks(function, *arguments):
    """Call `function`, and check that each axis name has one size across the arguments and the annotated result."""
    signature = inspect.signature(function)
    result = function(*arguments)
    assert signature.return_annotation is not signature.empty
    with jaxtyped("context"):
        for name, value in signature.bind(*arguments).arguments.items():
            _assert_matches_annotation(value, signature.parameters[name].annotation, name)
        _assert_matches_annotation(result, signature.return_annotation, "the result")
    return result
