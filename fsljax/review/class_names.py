"""Validation of the class names that are typed on the page. Each becomes a directory name."""

import unicodedata
from collections.abc import Iterable

from fsljax.datasets.names import NONE_DIRECTORY, UNSURE_DIRECTORY, normalize_class_name
from fsljax.errors import UserError
from fsljax.images.walk import is_ignored_name, normalize_unicode
from fsljax.outputs import sorting

# Unicode categories: controls, surrogates, and line and paragraph separators. Format characters (Cf) are allowed,
# because Persian and the Indic scripts need U+200C and U+200D.
_FORBIDDEN_CATEGORIES = {"Cc", "Cs", "Zl", "Zp"}
_INVISIBLE_CATEGORIES = {"Cf", "Zs"}


def validate_class_name(name: str, existing_names: Iterable[str]) -> str:
    """Returns `name` in NFC, without surrounding whitespace.

    Args:
        name: The proposed class name.
        existing_names: The classes from which it must be distinguishable.

    Raises:
        UserError: With the rule that `name` violates, worded for the page.
    """
    name = normalize_unicode(name.strip())
    violation = _find_violation(name)
    if violation:
        raise UserError(violation)
    for existing_name in existing_names:
        if normalize_class_name(existing_name) == normalize_class_name(name):
            raise UserError(f"There is a class “{existing_name}” already.")
    return name


def _find_violation(name: str) -> str | None:
    categories = set(map(unicodedata.category, name))
    if categories <= _INVISIBLE_CATEGORIES:
        return "A class name cannot be blank."
    if categories & _FORBIDDEN_CATEGORIES:
        return "A class name cannot contain tabs, line breaks or other control characters."
    if "/" in name or "\\" in name:
        return "A class name cannot contain a slash, because it is also the name of a folder."
    if name.startswith("."):
        return "A class name cannot start with a dot, because its folder would be hidden."
    if is_ignored_name(name) or name.lower() in (NONE_DIRECTORY, UNSURE_DIRECTORY):
        return f"The name “{name}” is reserved for a special folder. Choose another."
    if sorting.sanitize_name(name) != name:
        return "That name is too long for a folder, or is not allowed as a folder name on this computer."
    return None
