"""A run's Orbax checkpoints. They hold host arrays, so they open on any number of devices."""

import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orbax.checkpoint as ocp

from fsljax import console, devices
from fsljax.errors import UserError
from fsljax.serialization.model_file import compute_checksum

DIRECTORY_NAME = "checkpoints"


class Checkpoint(NamedTuple):
    step: int
    accuracy: float  # on validation episodes
    seconds: float  # of training so far
    variables: dict[str, Any]
    optimizer: list[np.ndarray]  # only the leaves, so that changes to optax's classes do not matter


def _list_steps(workdir: Path) -> list[int]:
    # Orbax writes under another name, and renames the directory when it is complete.
    return sorted(int(path.name) for path in (workdir / DIRECTORY_NAME).glob("*") if path.name.isdecimal())


def _read_checkpoint(workdir: Path, step: int) -> Checkpoint | None:
    try:
        tree = ocp.PyTreeCheckpointer().restore(workdir / DIRECTORY_NAME / str(step))
        if tree.pop("checksum") == compute_checksum(tree):
            return Checkpoint(
                step, float(tree["accuracy"]), float(tree["seconds"]), tree["variables"], tree["optimizer"]
            )
    except Exception:  # Orbax and TensorStore report damage in many ways
        pass
    console.log_info(f"The checkpoint of step {step} in {workdir} is damaged, and is skipped.")
    return None


def read_checkpoints(workdir: Path) -> list[Checkpoint]:
    """Return the undamaged checkpoints, oldest first."""
    return [checkpoint for step in _list_steps(workdir) if (checkpoint := _read_checkpoint(workdir, step))]


def select_best_checkpoint(checkpoints: list[Checkpoint]) -> Checkpoint:
    """Return the one with the highest validation accuracy. Ties go to the latest."""
    return max(checkpoints, key=lambda checkpoint: (checkpoint.accuracy, checkpoint.step))


class CheckpointSaver:
    """Saves in the background, keeping the best and the latest, and the one before in case the latest is damaged."""

    def __init__(self, workdir: Path) -> None:
        self._workdir, self._orbax = workdir, ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())
        valid_checkpoints = read_checkpoints(workdir)
        self.latest: Checkpoint | None = valid_checkpoints[-1] if valid_checkpoints else None
        self.best: Checkpoint | None = select_best_checkpoint(valid_checkpoints) if valid_checkpoints else None
        if devices.is_main_process():
            (workdir / DIRECTORY_NAME).mkdir(exist_ok=True)
            for step in set(_list_steps(workdir)) - {checkpoint.step for checkpoint in valid_checkpoints}:
                # Into the new directory: Windows cannot rename onto an existing one.
                quarantine_directory = Path(tempfile.mkdtemp(prefix=f"damaged-{step}-", dir=workdir / DIRECTORY_NAME))
                (workdir / DIRECTORY_NAME / str(step)).rename(quarantine_directory / str(step))

    def save(self, checkpoint: Checkpoint) -> None:
        self.wait()
        if self.latest and self.best and devices.is_main_process():
            trash_directory = self._workdir / DIRECTORY_NAME / ".deleting"
            for step in set(_list_steps(self._workdir)) - {self.latest.step, self.best.step}:
                shutil.rmtree(trash_directory, ignore_errors=True)
                shutil.rmtree((self._workdir / DIRECTORY_NAME / str(step)).rename(trash_directory))
        tree = {key: value for key, value in checkpoint._asdict().items() if key != "step"}
        tree["accuracy"], tree["seconds"] = np.array(checkpoint.accuracy), np.array(checkpoint.seconds)
        self._call_orbax(
            self._orbax.save,
            self._workdir / DIRECTORY_NAME / str(checkpoint.step),
            {**tree, "checksum": compute_checksum(tree)},
        )
        self.latest, self.best = checkpoint, select_best_checkpoint([self.best or checkpoint, checkpoint])

    def wait(self) -> None:
        self._call_orbax(self._orbax.wait_until_finished)

    def _call_orbax(self, function: Any, *arguments: Any) -> None:
        try:
            function(*arguments)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            cause = "the disk is full" if "No space left" in str(error) else str(error).partition(" [")[0]
            raise UserError(
                f"Cannot save a checkpoint in {self._workdir}: {cause}. Earlier checkpoints are kept. Fix the cause, "
                "and run the same command to resume."
            ) from error
