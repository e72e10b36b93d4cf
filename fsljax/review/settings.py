"""The review state that class directories cannot express. It is stored in a hidden directory beside them."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from fsljax import files

STATE_DIRECTORY_NAME = ".fsljax-review"
_SHORTCUT_KEYS = "123456789"


class ReviewSettings:
    """The contents of `settings.json`.

    Attributes:
        shortcuts: The digit key of each class that has one.
        verified_hashes: Content hashes of suspected label errors that the user has checked.
    """

    def __init__(self, state_directory: Path, class_names: Sequence[str]) -> None:
        self._path = state_directory / "settings.json"
        record = files.read_json(self._path) if self._path.is_file() else {}
        self.shortcuts = _assign_shortcuts(class_names, record.get("shortcuts", {}))
        self.verified_hashes = frozenset[str](record.get("verified_hashes", ()))

    def update_shortcuts(self, class_names: Sequence[str], preferred: Mapping[str, str | None]) -> None:
        """Keeps the key of every remaining class. A new class gets its `preferred` key, or the lowest unused one."""
        shortcuts = _assign_shortcuts(class_names, self.shortcuts, preferred)
        if shortcuts != self.shortcuts:
            self.shortcuts = shortcuts
            with contextlib.suppress(OSError):  # a read-only support directory can still be viewed
                self._write_file(self.verified_hashes)

    def set_verified_hashes(self, verified_hashes: frozenset[str]) -> None:
        self._write_file(verified_hashes)
        self.verified_hashes = verified_hashes

    def _write_file(self, verified_hashes: frozenset[str]) -> None:
        files.write_json(self._path, {"shortcuts": self.shortcuts, "verified_hashes": sorted(verified_hashes)})


def _assign_shortcuts(class_names: Sequence[str], *preferences: Mapping[str, str | None]) -> dict[str, str]:
    """Earlier `preferences` take precedence."""
    shortcuts: dict[str, str] = {}
    for preference in preferences:
        for name in class_names:
            key = preference.get(name)
            if key and name not in shortcuts and key not in shortcuts.values():
                shortcuts[name] = key
    unassigned_names = [name for name in class_names if name not in shortcuts]
    unused_keys = [key for key in _SHORTCUT_KEYS if key not in shortcuts.values()]
    return shortcuts | dict(zip(unassigned_names, unused_keys, strict=False))
