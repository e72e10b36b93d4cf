"""The extension API, used as docs/extending.md shows it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from samples import TINY_OVERRIDES, make_pattern_images
from variants import make_pattern_split, prepare_training

import fsljax
from fsljax.backbones import BACKBONES, ResNet12
from fsljax.classifiers import CLASSIFIERS
from fsljax.config import checks
from fsljax.heads import HEADS, Head
from fsljax.methods import METHODS, bfau
from fsljax.network import Network
from fsljax.serialization import model_file
from fsljax.training import feed
from fsljax.transforms.preprocess import Preprocessing

ROOT = Path(__file__).parents[1]
*PLUGIN_BLOCKS, TRAINING_LOOP_BLOCK, ORBAX_BLOCK = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text("utf-8"), re.DOTALL
)
PLUGIN_PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "my-plugin"
version = "1"

[project.entry-points."fsljax.plugins"]
my_plugin = "my_plugin"
"""
# Runs the commands in argv[1] in one process, and prints each one's status and output.
DRIVER = """
import contextlib, io, json, sys
import fsljax.main
assert "site" in fsljax.__file__
outcomes = {}
for name, arguments in json.loads(sys.argv[1]).items():
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        outcomes[name] = fsljax.main.main(arguments), out.getvalue(), err.getvalue()
print(json.dumps(outcomes))
"""


@pytest.fixture(autouse=True)
def _restore_registries(monkeypatch):
    for registry in (BACKBONES, CLASSIFIERS, HEADS, METHODS):
        monkeypatch.setattr(registry, "entries", dict(registry.entries))
    monkeypatch.setattr(sys, "path", list(sys.path))


def install_package(source, target):
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", f"--target={target}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)


def run_installed(commands, *site_directories):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, site_directories))}
    arguments = json.dumps({name: list(map(str, command)) for name, command in commands.items()})
    result = subprocess.run([sys.executable, "-c", DRIVER, arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_an_installed_plugin_works_in_every_command(predict_arguments, class_directories, tmp_path):
    Path("plugin/my_plugin").mkdir(parents=True)
    Path("plugin/pyproject.toml").write_text(PLUGIN_PROJECT)
    Path("plugin/my_plugin/__init__.py").write_text("\n".join(PLUGIN_BLOCKS))
    install_package(ROOT, "site")
    install_package("./plugin", "plugin_site")

    def get_options(**values):
        common = {"model.size": 16, "epochs": 1, "checkpoints": 1, "eval.tune": False, "eval.shots": 1}
        common |= {
            "eval.episodes": 20,
            "eval.val_episodes": 20,
            "eval.pixel_baseline": False,
            "data": class_directories,
        }
        return [f"--config.{key}={value}" for key, value in (common | values).items()]

    backbone = {"model.backbone": "plain_cnn", "plain_cnn.channels": 12, "plain_cnn.depth": 1}
    method = {"method": "bfau_confidence", "confidence.weight": 0.3, "batch": 8}
    head = {"episodic.classifier": "weighted_distance", "weighted_distance.initial_weight": 0.5, "episodic.queries": 2}
    built_in = {"model.backbone": "conv4", "model.width": 0.1, "episodic.queries": 2}
    episodic = ["train", "--config=protonet_cifarfs"]
    predict = ["predict", "--support=examples", "photos", "--json", "--model=runs/head"]
    commands = {
        "table": ["table", "VI", "--config=quickstart", *get_options(**backbone, **method), "--workdir=runs/method"],
        "head": [*episodic, *get_options(**backbone, **head), "--workdir=runs/head"],
        "built_in": [*episodic, *get_options(**built_in), "--workdir=runs/built_in"],
        "evaluate": ["evaluate", "--model=runs/head", "--classifier=weighted_distance,nearest_neighbour", "--json"],
        "predict": [*predict, "--classifier=nearest_neighbour:scale=5", "--save=saved"],
        "learnt": [*predict, "--classifier=weighted_distance"],
        "export": ["export", "--model=saved", "--out=program"],
        "report": ["report", "runs", "--json"],
    }
    outcomes = run_installed(commands, "site", "plugin_site")
    assert not {name: err for name, (status, _, err) in outcomes.items() if status}
    assert min(row["accuracy"] for row in json.loads(outcomes["evaluate"][1])["results"]) > 60
    assert len({row["name"] for row in json.loads(outcomes["report"][1])["results"]}) == 5
    record = json.loads(Path("runs/method/crop/seed0/metrics.jsonl").read_text().splitlines()[0])
    weights = fsljax.load_config("quickstart").bfau
    expected_loss = sum(weights[term] * record[term] for term in ("ce", "fa", "kd")) + 0.3 * record["confidence"]
    assert record["loss"] == pytest.approx(expected_loss, rel=1e-4)
    assert jax.export.deserialize(bytearray(Path("program").read_bytes())).call(make_pattern_images(0, 2)).shape == (
        2,
        3,
    )

    shutil.copy("plugin/my_plugin/__init__.py", "my_plugin.py")
    commands = {name: commands[name] for name in ("report", "evaluate")} | {
        "saved": ["predict", "--support=saved", "photos"],
        "option": [*commands["evaluate"], "--plugin=my_plugin"],
    }
    without = run_installed(commands, "site")
    assert {row["name"] for row in json.loads(without["report"][1])["results"]} == {"protonet_cifarfs"}
    assert without["report"][2].count("plugin my_plugin") == 4 and "runs/head" in without["report"][2]
    assert all(without[name][0] == 1 and "plugin my_plugin" in without[name][2] for name in ("evaluate", "saved"))
    assert without["option"][1] == outcomes["evaluate"][1]


def test_one_more_loss_term_takes_at_most_25_lines():
    assert "add_loss" in PLUGIN_BLOCKS[0] and len(PLUGIN_BLOCKS[0].splitlines()) <= 25


@pytest.mark.slow
def test_the_documented_training_loop_learns():
    namespace = {}
    exec(TRAINING_LOOP_BLOCK, namespace)
    assert namespace["loss"] < 0.9 * np.log(len(namespace["split"].classes))


@pytest.mark.slow
def test_plain_orbax_restores_a_backbone(trained_workdir):
    namespace = {}
    exec(ORBAX_BLOCK.replace("runs/quickstart", trained_workdir.as_posix()), namespace)
    backbone = ResNet12(widths=fsljax.load(trained_workdir).network.encoder.widths)
    assert np.ptp(jax.jit(backbone.apply)(namespace["backbone_variables"], make_pattern_images(0, 2) / 255).pooled) > 0


@pytest.mark.parametrize("option", ["--config", "--plugin"])
def test_an_exception_in_a_users_file_shows_its_traceback(option, cli, tmp_path):
    path = tmp_path / "broken.py"
    path.write_text("def divide(count):\n    return 1 / count\n\n\ndivide(0)\n")
    outcome = cli("train", "--config=quickstart", f"{option}={path}")
    assert outcome.assert_error('broken.py", line 2, in divide', "return 1 / count", "ZeroDivisionError")
    assert "runpy" not in outcome.err


def test_a_config_file_can_register_its_own_fields(tmp_path):
    path = tmp_path / "own.py"
    path.write_text(PLUGIN_BLOCKS[0] + "get_config = lambda: fsljax.load_config('quickstart')")
    config = fsljax.load_config(path, {"method": "bfau_confidence", "confidence.weight": "2"})
    checks.check_config(config)
    assert config.confidence.weight == 2.0
    with pytest.raises(fsljax.UserError, match="the method bfau does not read it, unlike bfau_confidence"):
        checks.check_config(fsljax.load_config(path, {"confidence.weight": 2}))


def test_a_plugin_cannot_change_built_in_components():
    with pytest.raises(fsljax.UserError, match="built-in"):
        fsljax.register_method("bfau", bfau.build_method)
    fsljax.register_method("large_batches", bfau.build_method, {"batch": fsljax.Field(512)})
    with pytest.raises(fsljax.UserError, match="batch with different defaults"):
        fsljax.load_config("quickstart")


class ScaledHead(Head):
    def extract_features(self, backbone, images, train):
        features = backbone(images, train)
        return features._replace(pooled=get_factor() * features.pooled)


def get_factor():
    return 1.0


def make_model(head):
    network = Network(ResNet12(widths=(2, 2)), head)
    shapes = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, 16, 16, 3), np.float32))
    variables = jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), shapes)
    return fsljax.Model(network, variables, Preprocessing(16, 16, (0.5,) * 3, (0.5,) * 3))


def test_an_unregistered_head_or_an_unstorable_attribute_is_rejected(tmp_path):
    class ActivatedHead(Head):
        activation: object = nn.relu

    with pytest.raises(fsljax.UserError, match="register_head"):
        model_file.save_model(make_model(ScaledHead()), tmp_path)
    fsljax.register_head("activated", ActivatedHead)
    with pytest.raises(fsljax.UserError, match=r"ActivatedHead\.activation"):
        model_file.save_model(make_model(ActivatedHead()), tmp_path)


def test_cached_features_depend_on_a_plugins_code(monkeypatch):
    key = make_model(ScaledHead()).get_cache_key("pooled")
    assert make_model(ScaledHead()).get_cache_key("pooled") == key
    monkeypatch.setitem(globals(), "get_factor", lambda: 2.0)
    assert make_model(ScaledHead()).get_cache_key("pooled") != key


@pytest.mark.slow
def test_a_method_trains_only_the_parameters_that_it_selects():
    def build_method(context):
        return bfau.build_method(context)._replace(is_trainable=lambda path: path.endswith("conv3/scale"))

    fsljax.register_method("scales_only", build_method, bfau.FIELDS)
    config = fsljax.load_config("quickstart", TINY_OVERRIDES | {"method": "scales_only", "model.frozen_blocks": 2})
    _, create_state, run_steps = prepare_training(config, make_pattern_split(), 1)
    state = jax.jit(create_state)()
    before = jax.tree.map(np.array, state.variables["params"])
    state, _ = run_steps(state, next(feed.iterate_resident_batches(make_pattern_split())), np.uint32(0), 0)
    is_equal = jax.tree.leaves_with_path(jax.tree.map(np.array_equal, before, state.variables["params"]))
    changed = {"/".join(key.key for key in path) for path, equal in is_equal if not equal}
    assert changed == {"encoder/layer3_0/conv3/scale", "encoder/layer4_0/conv3/scale"}
