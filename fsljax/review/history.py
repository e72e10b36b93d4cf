"""Undo and redo stacks of transactions."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fsljax.errors import UserError

# An operation applies one change and returns its inverse, or None if it changed nothing.
Operation = Callable[[], "Operation | None"]


class Transaction(NamedTuple):
    id: int
    description: str
    operations: list[Operation]


class History:
    """Runs transactions. One that fails is rolled back, and leaves both stacks unchanged."""

    def __init__(self) -> None:
        self.undo_stack: list[Transaction] = []
        self.redo_stack: list[Transaction] = []
        self._ids = itertools.count(1)

    def execute(self, description: str, operations: Sequence[Operation]) -> None:
        """Runs `operations` as one transaction, and records it unless it changed nothing."""
        inverses = _run_operations(operations)
        if inverses:
            self.undo_stack.append(Transaction(next(self._ids), description, inverses))
            self.redo_stack.clear()

    def undo(self) -> str:
        """Reverts the last transaction, and returns its description."""
        if not self.undo_stack:
            raise UserError("There is nothing to undo.")
        return self._transfer_transaction(self.undo_stack, self.redo_stack)

    def redo(self) -> str:
        """Repeats the last reverted transaction, and returns its description."""
        if not self.redo_stack:
            raise UserError("There is nothing to redo.")
        return self._transfer_transaction(self.redo_stack, self.undo_stack)

    def _transfer_transaction(self, source: list[Transaction], target: list[Transaction]) -> str:
        inverses = _run_operations(source[-1].operations)
        description = source.pop().description
        if inverses:
            target.append(Transaction(next(self._ids), description, inverses))
        return description


def _run_operations(operations: Sequence[Operation]) -> list[Operation]:
    """Returns the inverses, in the order in which they must run."""
    inverses: list[Operation] = []
    try:
        for operation in operations:
            inverse = operation()
            if inverse:
                inverses.append(inverse)
    except Exception:
        for inverse in reversed(inverses):
            with contextlib.suppress(OSError):  # report the original error
                inverse()
        raise
    return inverses[::-1]
