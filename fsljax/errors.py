"""`UserError`, which the command line prints without a traceback, and helpers that format error messages."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import TypeVar

T = TypeVar("T")

# C0 and C1 control characters, and the surrogates that stand for undecodable bytes in a file name.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_MAX_LISTED_CHOICES = 40


def escape_control_characters(text: str, keep: str = "") -> str:
    """Replaces control characters with `\\uXXXX`, so that a terminal does not interpret them.

    Args:
        text: The text to escape.
        keep: Control characters to leave unescaped.

    Returns:
        The escaped text.
    """

    def escape_match(match: re.Match[str]) -> str:
        character = match[0]
        return character if character in keep else f"\\u{ord(character):04x}"

    return _CONTROL_CHARACTER.sub(escape_match, text)


def unescape_control_characters(text: str) -> str:
    """The inverse of `escape_control_characters`."""

    def unescape_match(match: re.Match[str]) -> str:
        character = chr(int(match[1], 16))
        return character if _CONTROL_CHARACTER.match(character) else match[0]

    return re.sub(r"\\u([0-9a-f]{4})", unescape_match, text)


class UserError(ValueError):
    """Invalid user input. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__(), keep="\n")


def make_unknown_name_error(kind: str, name: str, choices: Collection[str]) -> UserError:
    """Builds the error for an unknown name, with the closest valid name as a suggestion.

    Args:
        kind: What the name refers to, such as "classifier".
        name: The unknown name.
        choices: The valid names.

    Returns:
        The error, for the caller to raise.
    """
    matches = [choice for choice in choices if choice.startswith(name)]
    if not matches:
        matches = difflib.get_close_matches(name, choices, n=1)
    message = f"Unknown {kind} {name!r}."
    if name and matches:
        message += f" Did you mean {matches[0]!r}?"
    if len(choices) <= _MAX_LISTED_CHOICES:
        message += f" Choose from: {', '.join(choices)}."
    return UserError(message)


def get_entry(kind: str, name: str, table: Mapping[str, T]) -> T:
    """Looks up a user-supplied name.

    Args:
        kind: What the name refers to, for the error message.
        name: The key to look up.
        table: The valid names and their values.

    Returns:
        `table[name]`.

    Raises:
        UserError: If `name` is not in `table`.
    """
    if name not in table:
        raise make_unknown_name_error(kind, name, table)
    return table[name]


def format_truncated_list(names: Collection[str], max_count: int = 5) -> str:
    """Joins the first `max_count` of `names` with commas, and appends the number of omitted names."""
    text = escape_control_characters(", ".join(list(names)[:max_count]))
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text


def make_missing_extra_error(purpose: str, extra: str) -> UserError:
    """Builds the error for a feature, described by `purpose`, whose optional dependency group `extra` is missing."""
    return UserError(f"{purpose} needs the {extra!r} extra. In the fsljax directory, run: pip install '.[{extra}]'")
