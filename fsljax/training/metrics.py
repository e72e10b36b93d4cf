"""A run's log: `metrics.jsonl` and TensorBoard events."""

import json
from pathlib import Path

from fsljax import devices, files
from fsljax.serialization.run_directory import METRICS, read_metrics


class MetricsWriter:
    """Only the main process writes."""

    def __init__(self, workdir: Path, step: int) -> None:
        """Discard the records after `step`, which a resumed run is about to repeat."""
        self._path, self._events = workdir / METRICS, None
        if devices.is_main_process():
            from tensorboardX import SummaryWriter

            lines = [json.dumps(record) + "\n" for record in read_metrics(workdir) if record["step"] <= step]
            files.write_bytes(self._path, "".join(lines).encode())
            self._events = SummaryWriter(str(workdir / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def write(self, step: int, values: dict[str, float]) -> None:
        if self._events:
            with self._path.open("a") as file:
                file.write(json.dumps({"step": step, **values}) + "\n")
            for name, value in values.items():
                self._events.add_scalar(name, value, step)

    def close(self) -> None:
        if self._events:
            self._events.close()
