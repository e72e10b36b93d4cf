"""Guards output files: only fsljax's own, unmodified output is ever overwritten."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fsljax import files
from fsljax.errors import UserError
from fsljax.prediction import overwrite
from fsljax.serialization import model_file


class OutputFile(NamedTuple):
    """A file that a command will write.

    Attributes:
        option: The command-line option, such as "--sheet", for error messages.
        path: The file.
        kind: Such as "contact sheet". Only a file of the same kind is overwritten.
        is_own_output: Recognises the kind from the file alone, for when the cache has no hash of it.
    """

    option: str
    path: files.PathLike
    kind: str
    is_own_output: Callable[[Path], bool] | None = None


@contextlib.contextmanager
def guard_outputs(*outputs: OutputFile) -> Iterator[None]:
    """Checks `outputs` before the block writes them, and records their hashes so that a later run may replace them."""
    check_outputs(outputs)
    initial_versions = [_get_file_version(output) for output in outputs]
    try:
        yield
    finally:
        for output, initial_version in zip(outputs, initial_versions, strict=True):
            if _get_file_version(output) not in (None, initial_version):
                _record_hash(output)


def check_outputs(outputs: Sequence[OutputFile], input_paths: Iterable[str] = ()) -> None:
    """Checks that files can be written without losing data.

    Args:
        outputs: The files that a command will write.
        input_paths: The files that it reads.

    Raises:
        UserError: If an output is not writable, or would overwrite an input, another output or a file of the user's.
    """
    outputs_by_target: dict[Path, OutputFile] = {}
    for output in outputs:
        first_output = outputs_by_target.setdefault(files.resolve_path(output.path), output)
        if first_output is not output:
            raise UserError(
                f"{first_output.option} and {output.option} would both write {output.path}. Use different paths."
            )
    # Resolving many input paths is slow, and is needed only if an output exists.
    any_target_exists = any(target.exists() for target in outputs_by_target)
    real_input_paths = set(map(os.path.realpath, input_paths)) if any_target_exists else set()
    for target, output in outputs_by_target.items():
        model_file.check_output(output.path, output.kind)
        prefix = f"Cannot write {output.option}={output.path}"
        check_writable(target.parent, prefix)
        if str(target) in real_input_paths:
            raise UserError(f"{prefix}: it is an input, and would be overwritten. Choose another path.")
        overwrite.check_replaceable(target, output.kind, functools.partial(_is_unmodified, output), prefix)


def check_writable(directory: Path, prefix: str) -> None:
    """Raises UserError, starting with `prefix`, unless files can be created in `directory`, which need not exist."""
    ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if not ancestor.is_dir():
        raise UserError(f"{prefix}: {ancestor} is a file, not a directory.")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise UserError(f"{prefix}: permission denied for {ancestor}.")


def is_replaceable(output: OutputFile) -> bool:
    """Whether the existing file at `output.path` is empty, or is unmodified since fsljax wrote it."""
    return overwrite.is_replaceable(output.path, functools.partial(_is_unmodified, output))


def _is_unmodified(output: OutputFile, target: Path) -> bool:
    hash_path = _get_hash_path(output)
    if hash_path.is_file():
        return hash_path.read_bytes() == files.hash_file(target).encode()
    return output.is_own_output is not None and output.is_own_output(target)


def _record_hash(output: OutputFile) -> None:
    with contextlib.suppress(OSError):  # the cache is optional
        content_hash = files.hash_file(files.resolve_path(output.path))
        files.write_bytes(_get_hash_path(output), content_hash.encode())


def _get_file_version(output: OutputFile) -> tuple[int, int] | None:
    """Returns a value that changes when the file is written, or None if there is no file."""
    target = files.resolve_path(output.path)
    if not target.is_file():
        return None
    status = target.stat()
    return status.st_ino, status.st_mtime_ns


def _get_hash_path(output: OutputFile) -> Path:
    key = files.hash_values(output.kind, str(files.resolve_path(output.path)))
    return files.get_cache_directory() / "outputs" / key
