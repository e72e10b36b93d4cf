"""Contract tests for the training methods, their variants and the shipped configs."""

import copy
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from samples import TINY_OVERRIDES, make_low_contrast_images
from shapes import call_with_shape_checks
from variants import (
    EPISODIC_HEADS,
    FULL_WIDTH_CONFIGS,
    SMALL_RENET_OVERRIDES,
    VARIANTS,
    make_pattern_split,
    prepare_training,
)

import fsljax
from fsljax.backbones import BACKBONES
from fsljax.classifiers import CLASSIFIERS
from fsljax.config import checks, schema
from fsljax.config.files import list_shipped_configs
from fsljax.config.recipes import get_preprocessing
from fsljax.datasets.store import INDEX_DTYPE, Split
from fsljax.datasets.tasks import Task
from fsljax.evaluation import scoring
from fsljax.heads import HEADS
from fsljax.methods import METHODS
from fsljax.methods.base import Batch, TrainingContext
from fsljax.reporting import tables
from fsljax.training import feed

pytestmark = pytest.mark.slow

STEP_COUNT = 120


def test_every_method_has_a_test_variant():
    covered_methods = {fsljax.load_config(name, overrides).method for name, overrides in VARIANTS.values()}
    assert covered_methods == set(METHODS) == set(FULL_WIDTH_CONFIGS)


def make_low_contrast_split(first_index, images_per_class=24):
    return dataclasses.replace(
        make_pattern_split(8, images_per_class), pixels=make_low_contrast_images(first_index, 8, images_per_class)
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_training_improves_accuracy_on_held_out_images(variant):
    name, overrides = VARIANTS[variant]
    config = fsljax.load_config(name, {**TINY_OVERRIDES, **overrides})
    split, held_out = make_low_contrast_split(0), make_low_contrast_split(100)
    method, create_state, run_steps = prepare_training(config, split, 1, STEP_COUNT)
    state = jax.jit(create_state, out_shardings=fsljax.devices.get_sharding())()
    data = next(feed.iterate_resident_batches(split))

    def evaluate_held_out():
        features = fsljax.Model(method.network, state.variables, get_preprocessing(config)).embed(held_out.pictures())
        return scoring.compute_accuracies(CLASSIFIERS["prototype"], features, held_out.counts, Task(), 100, 0).mean()

    initial_accuracy = evaluate_held_out()
    training_accuracies = []
    for step_index in range(STEP_COUNT):
        state, metrics = run_steps(state, data, np.uint32(0), step_index)
        training_accuracies.append(metrics["accuracy"])
    if config.method == "moco":  # without labels, the colour cast is a valid feature; chance level is 1 in 24
        assert np.mean(training_accuracies[-10:]) > 40
    else:
        assert evaluate_held_out() > max(80, initial_accuracy + 20)


@pytest.mark.parametrize("method_name", METHODS)
@pytest.mark.parametrize("backbone", ["conv4", "resnet12", "resnet50", "vit_small"])
def test_every_method_supports_every_backbone_kind(backbone, method_name, monkeypatch):
    """Only traces the step, which trains the last block with AdamW and Muon."""
    depth_attributes = {"resnet50": {"depths": (1, 1, 1, 1)}, "vit_small": {"depth": 2}}.get(backbone, {})
    entry = BACKBONES.get_entry(backbone)
    monkeypatch.setitem(
        BACKBONES.entries, backbone, entry._replace(component=entry.component.clone(**depth_attributes))
    )
    overrides = {"method": method_name, "model.backbone": backbone, "model.size": 32, "optimizer.name": "adamw"}
    overrides |= {
        "moco.queue": 16,
        "renet.cross": "caa",
        "model.frozen_blocks": len(BACKBONES[backbone].block_layers) - 1,
    }
    method, create_state, run_steps = prepare_training(
        fsljax.load_config("quickstart", TINY_OVERRIDES | SMALL_RENET_OVERRIDES | overrides), make_pattern_split(), 1
    )
    state = jax.eval_shape(create_state)
    new_state, metrics = jax.eval_shape(
        run_steps, state, feed.get_batch_shapes(make_pattern_split(), method, 1, False), np.uint32(0), 0
    )
    assert jax.tree.map(np.shape, new_state) == jax.tree.map(np.shape, state)
    assert {metric.shape for metric in metrics.values()} == {()}
    indices = method.sample(jax.random.key(0), 0)
    batch = Batch(*(jnp.asarray(field)[indices] for field in next(feed.iterate_resident_batches(make_pattern_split()))))
    assert jax.eval_shape(
        functools.partial(call_with_shape_checks, method.compute_loss), state.variables, batch, jax.random.key(0)
    )


@pytest.mark.parametrize("method_name", METHODS)
def test_method_reads_only_declared_fields(method_name):
    config = fsljax.load_config(
        "quickstart", {**TINY_OVERRIDES, **SMALL_RENET_OVERRIDES, "method": method_name, "moco.queue": 16}
    )
    declared_fields = schema.get_active_fields(config)
    with config.unlocked():
        for key in schema.get_all_fields().keys() - declared_fields.keys():
            del config[key]
    method, create_state, run_steps = prepare_training(config, make_pattern_split(), 1)
    jax.eval_shape(
        run_steps,
        jax.eval_shape(create_state),
        feed.get_batch_shapes(make_pattern_split(), method, 1, False),
        np.uint32(0),
        0,
    )
    assert METHODS.get_entry(method_name).fields.keys() <= declared_fields.keys() < schema.get_all_fields().keys()


def test_sequential_episodes_average_the_single_episode_gradients(class_directories, monkeypatch):
    monkeypatch.setattr(
        TrainingContext, "augment_batch", lambda self, key, batch: batch.images.repeat(2, 1).repeat(2, 2) / 255
    )
    split = fsljax.open_data(class_directories).split("train")
    key = jax.random.key(0)
    overrides = {
        **TINY_OVERRIDES,
        **SMALL_RENET_OVERRIDES,
        "renet.cross": "none",
        "renet.cca": False,
        "renet.scr": False,
    }
    overrides["renet.episodes_in_turn"] = True
    (two_episode_method, create_state, _), (one_episode_method, _, _) = (
        prepare_training(
            fsljax.load_config("renet_csa_glyphs", {**overrides, "renet.episodes": episode_count}), split, 1
        )
        for episode_count in (2, 1)
    )
    variables = jax.jit(create_state)().variables
    data = next(feed.iterate_resident_batches(split))
    indices = two_episode_method.sample(key, 0)

    @functools.partial(jax.jit, static_argnums=0)
    def compute_loss_and_gradient(compute_loss, indices):
        batch = jax.tree.map(lambda field: field[indices], data)
        return jax.value_and_grad(lambda params: compute_loss({**variables, "params": params}, batch, key)[0])(
            variables["params"]
        )

    combined = ravel_pytree(compute_loss_and_gradient(two_episode_method.compute_loss, indices))[0]
    first, second = (
        ravel_pytree(compute_loss_and_gradient(one_episode_method.compute_loss, episode_indices))[0]
        for episode_indices in indices.reshape(2, -1)
    )
    np.testing.assert_allclose(combined, (first + second) / 2, atol=1e-3, rtol=1e-3)


def make_placeholder_split(class_count=64, images_per_class=600):
    """Return a split of CIFAR-FS's size whose rows all refer to one black image."""
    index = np.zeros(class_count * images_per_class, INDEX_DTYPE)
    return Split(
        "train",
        tuple(map(str, range(class_count))),
        np.full(class_count, images_per_class, np.int32),
        index,
        np.zeros((1, 32, 32, 3), np.uint8),
    )


@pytest.mark.parametrize("name", list_shipped_configs())
def test_shipped_config_is_valid_and_documents_its_command(name):
    config = fsljax.load_config(name)
    checks.check_config(config)
    assert prepare_training(config, make_placeholder_split(), 1)[0].steps_per_epoch > 0
    assert f"fsljax train --config={name}" in list_shipped_configs()[name].read_text()


@pytest.mark.parametrize("name", ["bfau_cifarfs", "bfau_folder", "moco_cifarfs", "renet_cifarfs", "renet_caa_cifarfs"])
def test_full_size_steps_lower_for_tpu_and_gpu(name):
    _, create_state, run_steps = prepare_training(
        fsljax.load_config(name, {"model.dtype": "bfloat16"}), make_placeholder_split(), 8
    )
    shapes = ((38_400, 32, 32, 3), "uint8"), ((38_400,), "float32"), ((38_400,), "int32")
    data = Batch(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    program = jax.export.export(run_steps, platforms=("tpu", "cuda"))(
        jax.eval_shape(create_state), data, np.uint32(0), 0
    ).mlir_module()
    convolutions = [line for line in program.splitlines() if "stablehlo.convolution" in line and "x640x" in line]
    assert convolutions and all(line.split("-> ")[-1].count("bf16") for line in convolutions)
    assert "callback" not in program


@pytest.mark.parametrize(
    ("row", "view_count"), [("III/proxy", 1), ("III/equation7", 1), ("IV/ce+fa", 4), ("IV/ce+ssl", 4)]
)
def test_unused_views_are_not_computed(row, view_count):
    table, name = row.split("/")
    config = fsljax.load_config("bfau_cifarfs", tables.TABLES[table][name].overrides)
    assert prepare_training(config, make_placeholder_split(), 1)[0].images_per_step == 56 * 2 * view_count


def test_fields_set_by_attribute_or_config_file_are_explicit(tmp_path):
    config = fsljax.load_config("renet_glyphs")
    config.bfau.kd = 0.0
    with pytest.raises(fsljax.UserError, match=r"bfau\.kd would have no effect"):
        fsljax.train(copy.deepcopy(config), tmp_path / "run")
    config_path = tmp_path / "own.py"
    config_path.write_text(
        "import fsljax\ndef get_config(): return fsljax.load_config('quickstart', {'bfau.kd': 0, 'moco.queue': 9})"
    )
    assert checks.get_ignored_keys(fsljax.load_config(config_path)) == {"moco.queue"}
    assert checks.get_ignored_keys(fsljax.load_config(config_path, {"method": "moco"})) == set()


@pytest.mark.parametrize(
    ("method_name", "key", "head_name"),
    [
        *(("renet", "renet.head", name) for name in EPISODIC_HEADS),
        ("episodic", "episodic.classifier", "renet"),
        ("bfau", "model.head", "linear"),
    ],
)
def test_head_trains_under_every_compatible_method(method_name, key, head_name):
    """Only traces the step."""
    overrides = {"method": method_name, key: head_name, "model.backbone": "conv4", "model.size": 32}
    overrides |= {"renet.queries": 1, "episodic.queries": 1, "episodic.inner_steps": 1, "optimizer.muon_rate": 0}
    method, create_state, run_steps = prepare_training(
        fsljax.load_config("quickstart", TINY_OVERRIDES | overrides), make_pattern_split(), 1
    )
    state = jax.eval_shape(create_state)
    data = feed.get_batch_shapes(make_pattern_split(), method, 1, False)
    new_state, _ = jax.eval_shape(run_steps, state, data, np.uint32(0), 0)
    assert type(method.network.head) is HEADS[head_name]
    assert jax.tree.map(np.shape, new_state) == jax.tree.map(np.shape, state)
