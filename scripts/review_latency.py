"""Measures how long `fsljax review` takes to answer a correction.

    python scripts/review_latency.py [--image-count=10000] [--model=MODEL] [--size=56]

A correction is timed from sending the request until the whole new state has been parsed. The response includes the new
predictions only if they are ready in time, so the delay until they are served is reported too. The default model's
features have the same length at 56 px as at 224 px, and are computed sooner. The exit status is 1 if any correction
exceeds the limit.
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

LIMIT_MS = 300
CLASS_COUNT = 5
EXAMPLES_PER_CLASS = 3
CORRECTION_COUNT = 24  # in each phase; the support set outgrows its padding, which forces recompilation
CORRECTION_INTERVAL_SECONDS = 0.5
# Only the images that are corrected have a camera file's size, since only those are hashed and copied on request.
LARGE_FILE_BYTES = 3_000_000
LARGE_FILE_STRIDE = 10

State = dict[str, Any]


class Client:
    def __init__(self, url: str) -> None:
        self._url = url
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def request(self, path: str, body: object = None) -> State:
        data = None if body is None else json.dumps(body).encode()
        with self._opener.open(self._url.replace("/?", f"/{path}?"), data) as response:
            return json.load(response)

    def wait_until(self, predicate: Callable[[State], bool], interval_seconds: float) -> State:
        while True:
            state = self.request("state")
            if state["problems"]:
                raise RuntimeError(f"The server reports problems: {state['problems']}")
            if predicate(state):
                return state
            time.sleep(interval_seconds)


def write_images(root: Path, query_count: int) -> None:
    """Writes distinct JPEG files. Each is a noisy version of its class's pattern."""
    rng = np.random.default_rng(0)
    patterns = rng.uniform(0, 255, (CLASS_COUNT, 6, 8, 3))
    paths = [f"examples/{index % CLASS_COUNT}/{index}.jpg" for index in range(CLASS_COUNT * EXAMPLES_PER_CLASS)]
    for index in range(query_count):
        prefix = "large" if index % LARGE_FILE_STRIDE == 0 else "small"
        paths.append(f"queries/{prefix}{index}.jpg")
    for index, path in enumerate(paths):
        pixels = (patterns[index % CLASS_COUNT] + rng.normal(0, 50, patterns.shape[1:])).clip(0, 255).astype(np.uint8)
        buffer = io.BytesIO()
        Image.fromarray(pixels).resize((160, 120)).save(buffer, "JPEG")
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(buffer.getvalue())
        if "large" in path:
            os.truncate(root / path, LARGE_FILE_BYTES)  # a decoder ignores the padding


def select_large_image(state: State) -> str:
    cards = state["cards"]
    rows = zip(cards["id"], cards["name"], cards["label"], cards["can_label"], strict=True)
    return next(key for key, name, label, can_label in rows if name.startswith("large") and can_label and not label)


def measure_corrections(client: Client, phase: str) -> float:
    """Cycles through new labels, a relabelling, an undo and a redo. Returns the longest response time in ms."""
    response_times: list[float] = []
    prediction_times: list[float] = []
    state = client.request("state")
    image_id = label = ""
    for index in range(CORRECTION_COUNT):
        body: State
        if index % 8 < 5:
            image_id, label = select_large_image(state), str(index % CLASS_COUNT)
            path, body = "label", {"labels": [[image_id, label, None]]}
        elif index % 8 == 5:
            path, body = "label", {"labels": [[image_id, str(index % CLASS_COUNT), label]]}
        else:
            path = "undo" if index % 8 == 6 else "redo"
            body = {"transaction_id": state[path]["id"]}
        start_time = time.perf_counter()
        state = client.request(path, body)
        response_times.append(1000 * (time.perf_counter() - start_time))
        if not state["isSortCurrent"]:
            state = client.wait_until(lambda state: state["isSortCurrent"], 0.1)
        prediction_times.append(1000 * (time.perf_counter() - start_time))
        time.sleep(CORRECTION_INTERVAL_SECONDS)
    print(f"{phase} ({state['imageCount'] - state['pendingCount']:,} of {state['imageCount']:,} embedded):")
    print(f"  response:        {format_times(response_times)}")
    print(f"  new predictions: {format_times(prediction_times)}", flush=True)
    return max(response_times)


def measure_group_confirmation(client: Client) -> None:
    """Its time grows with the group, because every image is copied and flushed to disk before the response."""
    state = client.request("state")
    group = next(group for group in state["groups"] if group["className"] and group["pendingIds"])
    labels = [[image_id, group["className"], None] for image_id in group["pendingIds"][:100]]
    start_time = time.perf_counter()
    client.request("label", {"labels": labels})
    print(f"Confirming {len(labels)} images at once: {1000 * (time.perf_counter() - start_time):.0f} ms")


def format_times(times_ms: Sequence[float]) -> str:
    return f"median {statistics.median(times_ms):.0f} ms, maximum {max(times_ms):.0f} ms, of {len(times_ms)}"


def run_measurements(client: Client) -> float:
    """Returns the longest response time of a correction, in ms."""
    client.wait_until(lambda state: state["imageCount"] - state["pendingCount"] >= 50 * LARGE_FILE_STRIDE, 1)
    longest_ms = measure_corrections(client, "While embedding")
    client.wait_until(lambda state: not state["isBusy"], 2)
    longest_ms = max(longest_ms, measure_corrections(client, "After embedding"))
    measure_group_confirmation(client)
    return longest_ms


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--image-count", type=int, default=10_000, help="at least 1,000")
    parser.add_argument("--model", help="default: that of fsljax review")
    parser.add_argument("--size", type=int, default=56)
    args = parser.parse_args()
    if args.image_count < 1000:
        parser.error(f"--image-count must be at least 1,000, not {args.image_count}")
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        write_images(root, args.image_count)
        command = [sys.executable, "-m", "fsljax.main", "review", "--no-browser", f"--size={args.size}"]
        command += [f"--support={root / 'examples'}", str(root / "queries")]
        if args.model:
            command.append(f"--model={args.model}")
        environment = {**os.environ, "FSLJAX_HOME": str(root / "cache")}  # no cached features or compiled programs
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
            assert server.stdout
            try:
                longest_ms = run_measurements(Client(server.stdout.readline().strip()))
            finally:
                server.terminate()
    print(f"Slowest correction: {longest_ms:.0f} ms (limit {LIMIT_MS} ms)")
    return int(longest_ms > LIMIT_MS)


if __name__ == "__main__":
    sys.exit(main())
