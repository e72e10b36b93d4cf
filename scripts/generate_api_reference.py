"""Writes docs/api.md from the docstrings of the public names.

python scripts/generate_api_reference.py
"""

import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docstring_parser

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = ("", ".backbones", ".heads", ".losses", ".methods", ".nn", ".transforms")
_SKIPPED_PARAMETERS = ("self", "cls", "parent", "name")


def format_signature(name: str, function: Any) -> str:
    """Return the signature with defaults, and with the shapes of array arguments in place of other annotations."""
    parts = []
    is_class = inspect.isclass(function)
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name in _SKIPPED_PARAMETERS[: 4 if is_class else 2]:
            continue
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        part = "**" * (parameter.kind == parameter.VAR_KEYWORD) + parameter.name
        if dimensions := getattr(parameter.annotation, "dim_str", None):
            part += f"[{', '.join(dimensions.split())}]"
        if parameter.default is not parameter.empty:
            is_literal = isinstance(parameter.default, int | float | str | tuple | None)
            part += f"={parameter.default!r}" if is_literal else "=..."
        parts.append(part)
    return f"{name}({', '.join(parts)})"


def format_docstring(docstring: str) -> Iterator[str]:
    parsed = docstring_parser.parse(docstring, docstring_parser.DocstringStyle.GOOGLE)
    yield from filter(None, [(parsed.description or "").strip()])
    items = [(f"`{parameter.arg_name}`", parameter.description) for parameter in parsed.params]
    items += [("Returns", returns.description) for returns in parsed.many_returns]
    items += [(f"Raises `{raises.type_name}`", raises.description) for raises in parsed.raises]
    if items:
        yield "\n".join(f"- {title}: {' '.join((text or '').split())}" for title, text in items)


def format_entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if not (inspect.isclass(value) and issubclass(value, Exception)):
        yield f"`{format_signature(name, value)}`"
    yield from format_docstring(value.__doc__)
    for member_name, member in vars(value).items() if inspect.isclass(value) else ():
        member = getattr(member, "__func__", member)
        is_public = member_name == "__call__" or not member_name.startswith(("_", "set_"))
        if not (is_public and (inspect.isfunction(member) or isinstance(member, property)) and member.__doc__):
            continue
        title = f"{name}.{member_name}"
        yield f"**`{title if isinstance(member, property) else format_signature(title, member)}`**"
        yield from format_docstring(member.__doc__)


def generate_reference() -> str:
    blocks = ["# API reference", "Generated from the docstrings. Brackets after an argument give its shape."]
    for suffix in MODULES:
        module = importlib.import_module(f"fsljax{suffix}")
        blocks.append(f"## {module.__name__}")
        for name in module.__all__:
            blocks += format_entry(name, getattr(module, name))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_reference(), "utf-8")
