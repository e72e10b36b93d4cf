"""Interrupts `fsljax data` while its worker processes start."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from samples import write_class_directories

# Runs the command with two slow worker processes, however small the dataset is.
SCRIPT = """import signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores SIGINT in background jobs
from fsljax.datasets import prepare
from fsljax.main import main
prepare._MIN_IMAGES_FOR_PROCESSES = 0
prepare._write_chunk = lambda *args: time.sleep(60)
Parallel = prepare.joblib.Parallel
prepare.joblib.Parallel = lambda n_jobs, **options: Parallel(2, **options)
sys.exit(main())"""


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
@pytest.mark.parametrize(("signal_number", "kill_function"), [(signal.SIGINT, "killpg"), (signal.SIGTERM, "kill")])
def test_signal_stops_workers_without_traceback(tmp_path, signal_number, kill_function):
    command = [sys.executable, "-c", SCRIPT, "data", write_class_directories(tmp_path / "data", 3, 8)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        parent = psutil.Process(process.pid)
        children = []
        while process.poll() is None and len(children) < 3:  # two resource trackers start before the first worker
            time.sleep(0.002)
            children = parent.children()
        while process.poll() is None:  # retry, because SIGINT is ignored while the workers start
            getattr(os, kill_function)(process.pid, signal_number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
        _, stderr = process.communicate(timeout=30)  # returns once no child holds the pipe open
    assert process.returncode == 130, stderr
    assert "Interrupted" in stderr
    assert "Traceback" not in stderr
    _, survivors = psutil.wait_procs(children, 5)
    assert not [child for child in survivors if child.status() != psutil.STATUS_ZOMBIE]
