"""The selection of the export format, and the `jax.export` program."""

import os
import sys

import jax
import numpy as np
import pytest
from PIL import Image
from samples import make_pattern_images

import fsljax


@pytest.mark.parametrize("name", ["x.pth", "X.PT", "x.tflite", "x.png", "x.json", "x.gz"])
def test_suffix_of_another_format_is_rejected(name, pretrained_directory, cli, tmp_path):
    cli("export", "--model", pretrained_directory, "--out", tmp_path / name).assert_error(
        "names another format", ".jax"
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("content", [b"notes", bytes(1000)], ids=["text", "zeros"])
@pytest.mark.parametrize(
    ("name", "kind"), [("x", "exported program"), ("x.ONNX", "ONNX model"), ("x.SafeTensors", "PyTorch export")]
)
def test_existing_file_is_kept(name, kind, content, pretrained_directory, cli, tmp_path):
    (tmp_path / name).write_bytes(content)
    cli("export", "--model", pretrained_directory, "--out", tmp_path / name).assert_error("overwritten", kind)
    assert (tmp_path / name).read_bytes() == content


@pytest.mark.parametrize("name", ["pipe", "pipe.onnx", "pipe.safetensors"])
def test_special_file_is_kept(name, pretrained_directory, cli, tmp_path):
    os.mkfifo(tmp_path / name)
    cli("export", "--model", pretrained_directory, "--out", tmp_path / name).assert_error("overwritten")
    assert (tmp_path / name).is_fifo()


def test_missing_onnx_extra_is_named(pretrained_directory, cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "fsljax.export.onnx_model", raising=False)
    monkeypatch.delattr("fsljax.export.onnx_model", raising=False)
    cli("export", "--model", pretrained_directory, "--out", tmp_path / "x.onnx").assert_error("pip install '.[onnx]'")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fixture_name", "resample"), [("pretrained_directory", "bicubic"), ("tiny_model_directory", "bilinear")]
)
def test_program_states_its_requirements_and_uses_highest_precision(fixture_name, resample, request, cli, tmp_path):
    model_directory = request.getfixturevalue(fixture_name)
    path = tmp_path / "embedder.jax"
    for _ in range(2):  # an earlier program is replaced
        output = cli("export", "--model", model_directory, "--out", path).out
        assert f"jax>={jax.__version__}" in output and f"{resample} filter" in output
    program = jax.export.deserialize(bytearray(path.read_bytes()))
    assert program.fun_name == f"resample_{resample}_jax_{jax.__version__}"
    lines = program.mlir_module().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line or "stablehlo.convolution" in line]
    assert products and all("HIGHEST" in line for line in products)

    image = Image.fromarray(make_pattern_images(0, 1, 70)[0])
    resized = image.resize(program.in_avals[0].shape[1:3], Image.Resampling[resample.upper()])
    expected = fsljax.load(model_directory).embed([image])
    np.testing.assert_allclose(program.call(np.asarray(resized)[None]), expected, atol=1e-4)
