"""The rule for overwriting a file: it must be empty, or be fsljax's own output of the same kind."""

from collections.abc import Callable
from pathlib import Path

from fsljax import files
from fsljax.errors import UserError


def is_replaceable(path: files.PathLike, is_own_output: Callable[[Path], bool]) -> bool:
    """Whether `path` is a regular file that is empty, or that `is_own_output` recognises."""
    target = files.resolve_path(path)
    return target.is_file() and (target.stat().st_size == 0 or is_own_output(target))


def check_replaceable(path: files.PathLike, kind: str, is_own_output: Callable[[Path], bool], prefix: str) -> None:
    """Checks that writing `path` loses none of the user's data.

    Args:
        path: The file to write. It need not exist.
        kind: The kind of output, such as "classifier", for the error message.
        is_own_output: Recognises an earlier output of that kind, given its real path.
        prefix: The start of the error message.

    Raises:
        UserError: If `path` exists and is not replaceable.
    """
    if files.resolve_path(path).exists() and not is_replaceable(path, is_own_output):
        raise UserError(
            f"{prefix}: the existing file would be overwritten, and it is not an unmodified {kind} that fsljax wrote. "
            "Choose another path, or delete the file."
        )
