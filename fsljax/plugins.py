"""Imports plugins and runs config files: the code of other packages."""

import functools
import importlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fsljax.errors import UserError

ENTRY_POINT_GROUP = "fsljax.plugins"

_loaded_entry_points: set[Any] = set()


class MissingPluginError(UserError):
    """A stored run or model uses a component that is not registered."""

    def __init__(self, kind: str, name: str, module: str) -> None:
        super().__init__(
            f"The {kind} {name!r} comes from the plugin {module}, which is not loaded. Install the plugin, or pass "
            "its module or file as --plugin."
        )


@contextmanager
def report_user_code_errors(description: str) -> Iterator[None]:
    """Convert an exception in a user's code to a `UserError` whose message includes the traceback."""
    try:
        yield
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        loader_modules = ("runpy", "importlib", "contextlib", __file__)
        report.stack[:] = [
            frame for frame in report.stack if not any(name in frame.filename for name in loader_modules)
        ]
        raise UserError(f"{description} raised an exception:\n{''.join(report.format()).rstrip()}") from error


def run_file(path: Path) -> dict[str, Any]:
    """Run a Python file and return its globals. Components that it registers are attributed to its file name."""
    return runpy.run_path(str(path), run_name=path.stem)


def load_plugin(module: str) -> None:
    """Import a plugin, which registers its components.

    Args:
        module: The name of a module that is installed or in the working directory, or the path of a `.py` file.
    """
    if "" not in sys.path:
        sys.path.append("")  # the working directory, which Python omits for a console script
    with report_user_code_errors(f"The plugin {module}"):
        if module.endswith(".py"):
            run_file(Path(module).expanduser())
        else:
            importlib.import_module(module)


def load_entry_points() -> None:
    """Import every installed plugin once. An entry point names a module, or a function that takes no arguments."""
    for entry_point in _list_entry_points():
        if entry_point in _loaded_entry_points:
            continue
        _loaded_entry_points.add(entry_point)  # before loading, since a plugin may itself read a registry
        try:
            with report_user_code_errors(f"The installed plugin {entry_point.value}"):
                target = entry_point.load()
                if callable(target):
                    target()
        except UserError:
            _loaded_entry_points.remove(entry_point)
            raise


@functools.cache
def _list_entry_points() -> list[Any]:
    from importlib.metadata import entry_points  # slow to import

    return list(entry_points(group=ENTRY_POINT_GROUP))
