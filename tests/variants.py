"""A small variant of every training method. As a script, it reports a step's gradients, FLOPs or platform.

python tests/variants.py gradients METHOD OUT.npz | operations | platform
"""

import json
import sys

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from samples import TINY_OVERRIDES, make_pattern_images

import fsljax
from fsljax.config.recipes import get_preprocessing
from fsljax.datasets.store import INDEX_DTYPE, Split
from fsljax.heads import HEADS
from fsljax.methods import METHODS
from fsljax.methods.base import Batch, TrainingContext
from fsljax.training import feed, step
from fsljax.training.optimizer import build_optimizer

EPISODIC_HEADS = [name for name, head in HEADS.items() if head.implements("predict") and name != "renet"]
SMALL_RENET_OVERRIDES = {"model.size": 32, "renet.hidden": 4, "renet.queries": 1}
VARIANTS = {
    "jigsaws": ("quickstart", {"bfau.views": "jigsaw"}),
    "crops in bfloat16": ("quickstart", {"bfau.views": "crop", "model.dtype": "bfloat16", "bfau.dropout": 0.1}),
    "resnet18 by tf-kd": (
        "quickstart",
        {
            "method": "soft_labels",
            "soft_labels.source": "tf_kd",
            "model.head": "linear",
            "model.backbone": "resnet18",
            "model.width": 0.125,
        },
    ),
    "moco": ("quickstart", {"method": "moco", "moco.queue": 16, "model.backbone": "conv4", "model.width": 0.5}),
    "maml": (
        "maml_cifarfs",
        {"model.width": 0.25, "shot": 3, "episodic.queries": 3, "episodic.inner_steps": 1, "episodic.inner_rate": 2.0}
        | {"augment.padding": 0.0, "augment.flip": False},
    ),
    "renet": (
        "renet_glyphs",
        {**SMALL_RENET_OVERRIDES, "shot": 2, "model.backbone": "resnet12_unpooled", "model.size": 16},
    ),
    "csa": ("renet_csa_glyphs", {**SMALL_RENET_OVERRIDES, "renet.episodes": 2, "model.recompute": "yes"}),
}
# At the papers' widths, which select the layers' fast paths.
FULL_WIDTH_CONFIGS = {
    "bfau": ("bfau_cifarfs", {"batch": 8}),
    "soft_labels": ("bfau_cifarfs", {"batch": 8, "method": "soft_labels"}),
    "moco": ("moco_cifarfs", {"batch": 16, "moco.queue": 32}),
    "episodic": ("protonet_cifarfs", {"episodic.way": 4}),
    "renet": ("renet_cifarfs", {"batch": 8, "renet.queries": 1}),
    "dense_episodes": ("renet_caa_cifarfs", {"renet.episodes": 2, "renet.queries": 1}),
}


def prepare_training(config, split, steps, total=40):
    """Return the method, its state initialiser, and a function that runs `steps` of the schedule's `total` steps."""
    method = METHODS[config.method](TrainingContext(config, split, get_preprocessing(config)))
    optimizer = build_optimizer(config.optimizer, total)

    def create_state():
        return step.init_state(method, optimizer, step.init_variables(method, config.model.size, np.uint32(0)))

    return method, create_state, step.compile_steps(method, optimizer, steps)


def make_pattern_split(class_count=8, images_per_class=8):
    index = np.zeros(class_count * images_per_class, INDEX_DTYPE)
    index["row"], index["aspect"] = np.arange(len(index)), 1
    pixels = np.concatenate([make_pattern_images(label, images_per_class, 32) for label in range(class_count)])
    return Split(
        "train", tuple(map(str, range(class_count))), np.full(class_count, images_per_class, np.int32), index, pixels
    )


def compute_loss_and_gradient(method_name, dtype):
    """Return one vector: the loss, followed by the flattened gradient."""
    name, overrides = FULL_WIDTH_CONFIGS[method_name]
    split = make_pattern_split()
    key = jax.random.key(0)
    method, create_state, _ = prepare_training(fsljax.load_config(name, {**overrides, "model.dtype": dtype}), split, 1)

    @jax.jit
    def compute_vector(variables, data):
        indices = method.sample(key, 0)
        batch = jax.tree.map(lambda field: field[indices], data)
        value_and_grad = jax.value_and_grad(
            lambda params: method.compute_loss({**variables, "params": params}, batch, key).loss
        )
        return ravel_pytree(value_and_grad(variables["params"]))[0]

    with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
        return np.asarray(
            compute_vector(jax.jit(create_state)().variables, Batch(split.pictures(), split.aspects, split.labels))
        )


def count_flops_per_device(method_name):
    """Count a step whose pairs and episodes are not divisible among three devices. SCR and CCA are disabled."""
    renet_overrides = {"renet.scr": False, "renet.cca": False, "renet.episodes": 2, "renet.queries": 2}
    overrides = {
        **TINY_OVERRIDES,
        **renet_overrides,
        "method": method_name,
        "batch": 14,
        "moco.queue": 16,
        "optimizer.muon_rate": 0,
    }
    overrides["episodic.queries"] = 3
    method, create_state, run_steps = prepare_training(
        fsljax.load_config("quickstart", {**overrides, "model.size": 32}), make_pattern_split(), 1
    )
    data = feed.get_batch_shapes(make_pattern_split(), method, 1, stream=False)
    # XLA counts no operations inside the CPU's library calls.
    compiler_options = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_backend_optimization_level": 0}
    return (
        run_steps.lower(jax.eval_shape(create_state), data, np.uint32(0), 0)
        .compile(compiler_options)
        .cost_analysis()["flops"]
    )


if __name__ == "__main__":
    if sys.argv[1] == "gradients":
        dtypes = {"float32", fsljax.devices.get_native_dtype()}
        np.savez(sys.argv[3], **{dtype: compute_loss_and_gradient(sys.argv[2], dtype) for dtype in dtypes})
    elif sys.argv[1] == "operations":
        print(json.dumps({name: count_flops_per_device(name) for name in METHODS}))
    else:
        print(jax.default_backend())
