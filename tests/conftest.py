import contextlib
import importlib.metadata
import io
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import hypothesis
import pytest
from samples import (
    SPECIAL_CLASS_NAMES,
    TINY_OVERRIDES,
    make_distinct_images,
    write_class_directories,
    write_class_images,
)

# Set before JAX starts. Workers and subprocesses inherit the directory, and so share compiled programs.
if "FSLJAX_TEST_HOME" not in os.environ:
    _home = tempfile.TemporaryDirectory(prefix="fsljax-tests-", ignore_cleanup_errors=True)
    os.environ["FSLJAX_TEST_HOME"] = _home.name
os.environ["FSLJAX_HOME"] = os.environ["FSLJAX_TEST_HOME"]
os.environ["JAX_PLATFORMS"] = "cpu"
# Most of the suite's time is compiling. Not level 0, whose rounding is less like that of real runs.
_xla_flags = ["--xla_backend_optimization_level=1"]
if importlib.metadata.version("jaxlib").startswith("0.10."):  # later versions reject this flag
    _xla_flags.append("--xla_cpu_use_fusion_emitters=false")  # the older code generator compiles much faster
os.environ.setdefault("XLA_FLAGS", " ".join(_xla_flags))

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared"


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def assert_error(self, *phrases):
        assert self.status != 0
        for phrase in phrases:
            assert str(phrase) in self.err, self.err
        return True


def run_command(*arguments):
    from fsljax.main import main

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as error:
            status = error.code
    return CommandResult(status, out.getvalue(), err.getvalue())


@pytest.fixture(scope="session")
def cli():
    """Runs the command line in this process. An exception that would be a traceback fails the test."""
    return run_command


@pytest.fixture(scope="session", autouse=True)
def _compilation_cache():
    from fsljax import devices

    devices.get_mesh()


@pytest.fixture(scope="session")
def reference_directory():
    if not SHARED.is_dir():
        pytest.skip("the reference data is not beside this checkout")
    sys.path.append(str(SHARED / "tools"))
    return SHARED


@pytest.fixture(scope="session")
def class_directories(tmp_path_factory):
    """A directory of 18 classes with 20 images each. An image is its class's pattern plus noise."""
    return write_class_directories(tmp_path_factory.mktemp("data") / "classes", 18, 20)


@pytest.fixture(scope="session")
def train_arguments(class_directories):
    """The command-line arguments of a training run that takes a second."""
    return [
        "train",
        "--config=quickstart",
        f"--data={class_directories}",
        *(f"--config.{key}={value}" for key, value in TINY_OVERRIDES.items()),
    ]


@pytest.fixture(scope="session")
def trained_workdir(train_arguments, tmp_path_factory):
    """A finished, tuned run. Tests copy it before changing it."""
    workdir = tmp_path_factory.mktemp("runs") / "tiny"
    result = run_command(*train_arguments, f"--workdir={workdir}")
    assert result.status == 0, result.err
    return workdir


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    """A stored model of the config of `trained_workdir`, for tests whose expected labels depend on the weights.

    Training amplifies rounding errors, so its result differs between processors and between versions of JAX.
    """
    return shutil.copytree(Path(__file__).with_name("tiny_model"), tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def renet_workdir(class_directories, tmp_path_factory):
    import fsljax

    renet_overrides = {
        "data": class_directories,
        "model.size": 32,
        "renet.hidden": 4,
        "renet.queries": 1,
        "renet.episodes_an_epoch": 5,
    }
    overrides = {**TINY_OVERRIDES, **renet_overrides, "eval.episodes": 10, "eval.val_episodes": 10}
    config = fsljax.load_config("renet_caa_glyphs", {key: value for key, value in overrides.items() if key != "batch"})
    workdir = tmp_path_factory.mktemp("runs") / "renet"
    fsljax.train(config, workdir)
    return workdir


@pytest.fixture
def predict_arguments(tmp_path, tiny_model_directory, monkeypatch):
    """Arguments of `predict`: 3 classes with special characters, 3, 2 and 1 support images, and 2 queries each."""
    monkeypatch.chdir(tmp_path)
    for label, (name, count) in enumerate(zip(SPECIAL_CLASS_NAMES, (3, 2, 1), strict=True)):
        images = make_distinct_images(50 + label, count + 2)
        write_class_images(tmp_path / "examples" / name, images[2:])
        write_class_images(tmp_path / "photos" / f"day{label}", images[:2])
    return ["predict", "--model", tiny_model_directory, "--support=examples", "photos"]


@pytest.fixture(scope="session")
def pretrained_directory(tmp_path_factory):
    """A small ViT with random weights, as if from the hub."""
    import jax
    import numpy as np

    from fsljax.backbones import ViT
    from fsljax.model import Model, Provenance
    from fsljax.network import Network
    from fsljax.serialization import model_file
    from fsljax.transforms.preprocess import Preprocessing

    network = Network(ViT(width=16, depth=3, heads=2, hidden=32, patch=8, grid=5, layer_scale=True, detailed=True))
    variables = jax.device_get(jax.jit(network.init)(jax.random.key(0), np.zeros((1, 24, 24, 3), np.float32)))
    preprocessing = Preprocessing(24, 24, (0.5,) * 3, (0.25,) * 3, "bicubic")
    directory = tmp_path_factory.mktemp("vit")
    model_file.save_model(Model(network, variables, preprocessing, Provenance(outside_data=True)), directory)
    return directory
