"""A background thread that reruns one task on demand."""

import threading
from collections.abc import Callable


class Worker:
    """Requests that arrive while the task runs are coalesced into one further run.

    Args:
        task: Runs without the lock.
        condition: Guards the worker's state, and is notified after each run.
        on_finish: Called after each run, with the lock held.

    Attributes:
        error: The message of the exception that ended the last run, if any.
    """

    def __init__(self, task: Callable[[], None], condition: threading.Condition, on_finish: Callable[[], None]) -> None:
        self.error: str | None = None
        self._task = task
        self._condition = condition
        self._on_finish = on_finish
        self._is_scheduled = False
        self._is_running = False
        self._is_closed = False
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._is_scheduled or self._is_running

    def schedule(self) -> None:
        with self._condition:
            self._is_scheduled = True
            self._condition.notify_all()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        self._thread.join()

    def _run_loop(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._is_scheduled or self._is_closed)
                if self._is_closed:
                    return
                self._is_scheduled = False
                self._is_running = True
            message = None
            try:
                self._task()
            except Exception as error:  # no caller can catch it, so the page reports it
                message = str(error) or repr(error)
            with self._condition:
                self.error = message
                self._is_running = False
                self._on_finish()
                self._condition.notify_all()
