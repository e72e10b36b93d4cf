"""The manifest of a `--copy-to` directory: each copy's source, and whether fsljax or the user chose its label."""

import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from fsljax import files, migrations
from fsljax.datasets.names import UNSURE_DIRECTORY
from fsljax.errors import UserError

FILE_NAME = ".fsljax-copies.jsonl"


@dataclasses.dataclass
class Entry:
    """The record of one copy. The field names are the manifest's JSON keys.

    Attributes:
        copy: The path relative to the directory, with forward slashes, or None if the copy is no longer there.
        sources: The absolute paths of the originals.
        state: "predicted" if fsljax chose its subdirectory, "accepted" if the user has since corrected other copies,
            "labelled" if the user labelled it in `review`, and "manual" if the user has moved, edited or deleted it.
        content: The content hash.
        index: Distinguishes the copies that have the same content.
    """

    copy: str | None
    sources: list[str]
    state: Literal["predicted", "accepted", "labelled", "manual"]
    content: str
    index: int


def has_manifest(directory: Path) -> bool:
    """Whether fsljax has copied images into `directory`."""
    return (directory / FILE_NAME).is_file() or _get_legacy_ledger_path(directory).is_file()


def read_entries(directory: Path) -> list[Entry]:
    """Reads the manifest of `directory`, if any. A later line supersedes an earlier one for the same copy.

    Raises:
        UserError: If a line has missing or unknown keys.
    """
    path = directory / FILE_NAME
    if path.is_file():
        records = files.read_json_lines(path)
    else:
        ledger = files.read_json_lines(_get_legacy_ledger_path(directory))
        records = migrations.upgrade_copy_ledger(ledger, str(directory), os.sep)
    try:
        entries = [Entry(**record) for record in records]
    except TypeError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or delete it.") from error
    return list({(entry.content, entry.index): entry for entry in entries}.values())


def write_entries(directory: Path, entries: Iterable[Entry]) -> None:
    """Atomically replaces the manifest of `directory` with `entries`."""
    files.write_bytes(directory / FILE_NAME, b"".join(map(_serialize_entry, entries)))
    _get_legacy_ledger_path(directory).unlink(missing_ok=True)


def append_entry(directory: Path, entry: Entry) -> None:
    """Appends `entry` to the manifest of `directory`."""
    with (directory / FILE_NAME).open("ab") as file:
        file.write(_serialize_entry(entry))


def accept_if_corrected(entries: list[Entry], displaced_entries: Iterable[Entry]) -> None:
    """Marks every prediction as accepted if the user has removed a copy from a class directory.

    Args:
        entries: All entries of a manifest. They are modified in place.
        displaced_entries: Those whose copy is no longer at its recorded path.
    """
    if any(entry.copy and not entry.copy.startswith(f"{UNSURE_DIRECTORY}/") for entry in displaced_entries):
        for entry in entries:
            if entry.state == "predicted":
                entry.state = "accepted"


def is_missing(directory: Path, entry: Entry) -> bool:
    """Whether `entry` records a path in `directory` at which there is no file."""
    return entry.copy is not None and not os.path.isfile(directory / entry.copy)


def find_unreviewed(paths: Iterable[str]) -> list[str]:
    """Returns the `paths` that fsljax copied under a predicted label, with no correction in their directory since."""
    real_paths = {path: files.resolve_path(path) for path in paths}
    predicted_hashes: dict[Path, str] = {}
    for directory in {real_path.parent.parent for real_path in real_paths.values()}:
        entries = read_entries(directory)
        accept_if_corrected(entries, (entry for entry in entries if is_missing(directory, entry)))
        for entry in entries:
            if entry.copy and entry.state == "predicted":
                predicted_hashes[directory / entry.copy] = entry.content
    return [
        path
        for path, real_path in real_paths.items()
        if real_path in predicted_hashes and predicted_hashes[real_path] == files.hash_file(real_path)
    ]


def _serialize_entry(entry: Entry) -> bytes:
    # An undecodable byte of a file name becomes a JSON escape.
    return json.dumps(vars(entry), ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _get_legacy_ledger_path(directory: Path) -> Path:
    """Returns the file in the cache that `migrations.upgrade_copy_ledger` converts."""
    key = files.hash_values(str(files.resolve_path(directory)))
    return files.get_cache_directory() / "sorted" / f"{key}.jsonl"
