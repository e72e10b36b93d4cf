"""Clean shutdown on SIGINT and SIGTERM."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def interrupt_on_sigterm() -> None:
    """Makes SIGTERM raise `KeyboardInterrupt`, so that unwinding stops the workers and removes temporary files."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Ignores SIGINT and defers SIGTERM while worker processes start.

    A terminal sends SIGINT to the whole process group, but the parent is responsible for stopping its workers. They
    inherit the ignored disposition, so the parent must ignore SIGINT during the block. SIGTERM is raised again after
    the block, when the workers can be stopped.
    """
    if threading.current_thread() is not threading.main_thread():  # only the main thread can set handlers
        yield
        return
    pending_signals: list[int] = []
    sigint_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    sigterm_handler = signal.signal(signal.SIGTERM, lambda signal_number, frame: pending_signals.append(signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, sigint_handler)
        signal.signal(signal.SIGTERM, sigterm_handler)
    if pending_signals:
        signal.raise_signal(signal.SIGTERM)
