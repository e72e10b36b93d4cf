"""Times `fsljax predict --classes` beside scripts/transformers_classes.py, as whole processes.

    python scripts/time_classes.py PHOTOS [--counts 1 600]

PHOTOS is searched recursively for JPEG files. SigLIP must be in the hub's cache. No run finds image features in
fsljax's cache. The first run has an empty cache, the next has the compiled programs, and the last also has the text
features.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The subdirectories of FSLJAX_HOME to delete before each run.
CACHE_STATES = {
    "empty cache": ("compiled", "texts", "pictures"),
    "new names": ("texts", "pictures"),
    "known names": ("pictures",),
}


def time_process(command: list[object], home: Path, stale_directories: tuple[str, ...], repeat_count: int) -> float:
    """Returns the shortest wall time of `command`, in seconds."""
    environment = {**os.environ, "FSLJAX_HOME": str(home)}
    durations = []
    for _ in range(repeat_count):
        for name in stale_directories:
            shutil.rmtree(home / name, ignore_errors=True)
        start = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL, env=environment)
        durations.append(time.perf_counter() - start)
    return min(durations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", metavar="PHOTOS", type=Path)
    parser.add_argument("--classes", default="apple,banana,melon,tomato,yoghurt")
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 600])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--precision", default="auto", help="of fsljax")
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter with torch and transformers")
    args = parser.parse_args()
    paths = sorted(path for path in args.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if len(paths) < max(args.counts):
        parser.error(f"{args.photos} has {len(paths)} JPEG files, but --counts needs {max(args.counts)}.")

    for count in args.counts:
        with tempfile.TemporaryDirectory() as root:
            home, queries = Path(root, "home"), Path(root, "queries")
            queries.mkdir()
            for index, path in enumerate(paths[:count]):
                shutil.copy(path, queries / f"{index}.jpg")
            baseline = [args.torch_python, Path(__file__).with_name("transformers_classes.py"), args.classes, queries]
            baseline_seconds = time_process(baseline, home, (), args.repeats)
            print(f"{count} images, transformers: {baseline_seconds:.1f} s", flush=True)
            options = [f"--classes={args.classes}", f"--precision={args.precision}"]
            command: list[object] = [sys.executable, "-m", "fsljax.main", "predict", *options, queries]
            for state, stale_directories in CACHE_STATES.items():
                seconds = time_process(command, home, stale_directories, args.repeats)
                speedup = baseline_seconds / seconds
                print(f"{count} images, fsljax, {state}: {seconds:.1f} s, {speedup:.2f} times the speed", flush=True)


if __name__ == "__main__":
    main()
