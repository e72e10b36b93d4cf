"""Writes a model or a classifier in a format that runs without fsljax, one format per file."""

import os

# By default, ONNX Runtime sends usage data to its vendor. It reads this variable when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
