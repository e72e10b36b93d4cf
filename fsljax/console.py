"""Log messages and progress bars, on standard error."""

import math
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from fsljax.errors import escape_control_characters

# Markup is off because messages quote the user's file and class names.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False)
_LOG_INTERVAL_SECONDS = 10
_UPDATE_INTERVAL_SECONDS = 0.1  # an update costs up to a millisecond


class ProgressCallback(Protocol):
    """Adds `count` completed units to a progress bar, and displays `note` after its status."""

    def __call__(self, count: int, note: str = "") -> None: ...


def log_info(message: str) -> None:
    """Prints `message` to standard error, with control characters escaped."""
    _console.print(escape_control_characters(message, keep="\n"), soft_wrap=True)


def disable_logging() -> None:
    """Suppresses all further log messages and progress bars."""
    _console.quiet = True


def get_program_name() -> str:
    """Returns the command that runs fsljax from the user's shell, where its virtual environment may be inactive."""
    return "fsljax" if shutil.which("fsljax") else shlex.join([sys.executable, "-m", "fsljax.main"])


@contextmanager
def show_progress(
    title: str, total: int, unit: str, completed: int = 0, log_immediately: bool = False
) -> Iterator[ProgressCallback]:
    """Shows a progress bar with the rate and the remaining time. Without a terminal, logs a line periodically.

    Args:
        title: The text before the bar.
        total: The total number of units.
        unit: The plural name of the unit, such as "images".
        completed: The number of units that are already complete.
        log_immediately: Whether to log the first line on the first update, instead of after the logging interval.

    Yields:
        The callback that advances the bar.
    """
    is_interactive = _console.is_terminal or _console.is_jupyter
    columns = TextColumn(title, markup=False), BarColumn(20), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=_console, transient=True, disable=not is_interactive, redirect_stdout=False)
    task_id = bar.add_task("starting", total=total, completed=completed)
    last_log_time = -math.inf if log_immediately else time.monotonic()
    last_update_time = -math.inf

    def advance(count: int, note: str = "") -> None:
        nonlocal last_log_time, last_update_time, completed
        completed += count
        now = time.monotonic()
        if now - last_update_time < _UPDATE_INTERVAL_SECONDS:
            return
        last_update_time = now
        bar.update(task_id, completed=completed)
        task = bar.tasks[0]
        status = f"{task.completed:,.0f}/{total:,}"
        if task.speed:
            status += f"  {task.speed:,.1f} {unit}/s  {timedelta(seconds=task.time_remaining or 0)} left"
        bar.update(task_id, description=f"{status}  {note}")
        if not is_interactive and now - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = now
            log_info(f"{title}  {task.description}")

    bar.start()
    try:
        yield advance
    finally:
        if is_interactive:
            bar.stop()
