"""Compares each method's loss and gradient on a GPU or TPU with the CPU's. Skipped if there is no accelerator.

With FSLJAX_TEST_PLATFORM=cpu, a second CPU process substitutes for the accelerator.
"""

import os
import subprocess
import sys

import numpy as np
import pytest
import variants

from fsljax.methods import METHODS

# (relative tolerance of the loss, minimum cosine similarity of the gradients). In bfloat16, near ties in max pooling
# and in the attention boxes resolve differently.
TOLERANCES = {"float32": (1e-3, 0.999), "bfloat16": (5e-2, 0.8)}


@pytest.fixture(scope="module")
def compute_on_accelerator(tmp_path_factory):
    """Computes a method's loss and gradient in a subprocess, because the test process is pinned to the CPU."""
    platform = os.environ.get("FSLJAX_TEST_PLATFORM", "")
    environment = {**os.environ, "JAX_PLATFORMS": platform, "XLA_FLAGS": ""}
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # pytest workers share the GPU
    command = [sys.executable, variants.__file__]
    if not platform and subprocess.check_output([*command, "platform"], env=environment).strip() == b"cpu":
        pytest.skip("no accelerator")

    def compute_loss_and_gradient(method):
        path = tmp_path_factory.mktemp("accelerator") / "gradients.npz"
        subprocess.run([*command, "gradients", method, path], env=environment, check=True)
        return np.load(path)

    return compute_loss_and_gradient


def split_loss_and_gradient(vector):
    vector = vector.astype(np.float64)
    return vector[0], vector[1:]


@pytest.mark.parametrize("method", METHODS)
def test_loss_and_gradient_match_cpu(compute_on_accelerator, method):
    expected_loss, expected_gradient = split_loss_and_gradient(variants.compute_loss_and_gradient(method, "float32"))
    expected_norm = np.linalg.norm(expected_gradient)
    vectors_by_dtype = compute_on_accelerator(method)
    assert "float32" in vectors_by_dtype
    for dtype, vector in vectors_by_dtype.items():
        tolerance, min_cosine = TOLERANCES[dtype]
        loss, gradient = split_loss_and_gradient(vector)
        norm = np.linalg.norm(gradient)
        assert loss == pytest.approx(expected_loss, rel=tolerance)
        assert norm == pytest.approx(expected_norm, rel=5 * tolerance)
        assert gradient @ expected_gradient / (norm * expected_norm) > min_cosine
