"""Notifying a review session of file system changes."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

import watchfiles

from fsljax.errors import UserError
from fsljax.review.session import ReviewSession

# Network file systems, link targets and replaced root directories produce no events, so a periodic scan backs them up.
_SCAN_INTERVAL_SECONDS = 15.0
_POLL_INTERVAL_SECONDS = 3.0  # if watching fails, as at the inotify limit
_EVENT_TIMEOUT_MS = 1000


@contextlib.contextmanager
def watch_files(session: ReviewSession) -> Iterator[None]:
    """Keeps `session` synchronised with its support directory and query images while the context is open."""
    stop_event = threading.Event()
    thread = threading.Thread(target=_run_watcher, args=(session, stop_event), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _run_watcher(session: ReviewSession, stop_event: threading.Event) -> None:
    with contextlib.suppress(OSError, RuntimeError, UnicodeError):
        _process_events(session, stop_event)
    while not stop_event.wait(_POLL_INTERVAL_SECONDS):
        _try_refresh(session)


def _process_events(session: ReviewSession, stop_event: threading.Event) -> None:
    roots = {str(session.support.root), *map(os.path.realpath, session.collection.paths)}
    batches = watchfiles.watch(
        *roots,
        watch_filter=None,
        stop_event=stop_event,
        rust_timeout=_EVENT_TIMEOUT_MS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    next_scan_time = 0.0  # the first scan finds the changes that preceded the watch
    for events in batches:
        if time.monotonic() >= next_scan_time or not all(session.is_index_current(path) for _, path in events):
            is_refreshed = _try_refresh(session)
            next_scan_time = time.monotonic() + _SCAN_INTERVAL_SECONDS if is_refreshed else 0.0


def _try_refresh(session: ReviewSession) -> bool:
    """A scan can fail because a directory is removed while it is being listed."""
    try:
        session.refresh()
    except (OSError, UserError):
        return False
    return True
