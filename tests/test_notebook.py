import importlib.util
import subprocess
from pathlib import Path

import nbclient
import nbformat
import pytest

pytestmark = pytest.mark.slow

NOTEBOOK_PATH = Path(__file__).parents[1] / "notebooks" / "colab.ipynb"


def test_notebook_runs_at_a_small_size(tmp_path, monkeypatch):
    monkeypatch.setenv("FSLJAX_NOTEBOOK_SMALL", "1")
    monkeypatch.chdir(tmp_path)
    notebook = nbformat.read(NOTEBOOK_PATH, 4)
    nbclient.execute(notebook)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
    text = "".join(output.get("text", "") for output in outputs)
    assert text.count("a picture of") == 5 and "5-shot nearest_example" in text


@pytest.mark.parametrize(("plugin", "extra"), [("libtpu", "jax[tpu]"), ("jax_cuda12_plugin", "jax[cuda12]")])
def test_jax_is_upgraded_together_with_its_plugin(monkeypatch, plugin, extra):
    commands = []
    install_cell = nbformat.read(NOTEBOOK_PATH, 4).cells[1].source
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda name: name == plugin or None)
        patch.setattr(subprocess, "run", lambda command, check: commands.append(command))
        exec(install_cell, {})
    assert [command[-2:] for command in commands] == [["./fsljax", extra]]
