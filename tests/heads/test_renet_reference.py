"""Comparisons with values computed by the RENet authors' code. Skipped without the reference data."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

import fsljax
from fsljax.datasets.tasks import Task
from fsljax.methods import renet
from fsljax.methods.episodes import add_ordinary_loss
from fsljax.pretrained import importing

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reference(reference_directory, cli, tmp_path_factory):
    import renet_weights

    directory = tmp_path_factory.mktemp("reference")
    save_file(renet_weights.weights(), directory / "w.safetensors")
    assert cli("import", directory / "w.safetensors", "--trained-on=cifar_fs", "--out", directory / "model").status == 0
    return (
        fsljax.load(directory / "model"),
        renet_weights.images(),
        np.load(reference_directory / "reference" / "renet_expected.npz"),
    )


def test_maps_and_correlations(reference):
    model, images, expected = reference

    def compute_stages(bound):
        backbone_maps = bound.encoder(images[:12]).map
        scr_maps = bound.head.apply_scr(backbone_maps)
        correlation = bound.head.cca.correlate(
            bound.head.center_channels(scr_maps[:3]), bound.head.center_channels(scr_maps[6:])
        )
        return backbone_maps[:2], scr_maps[:2], correlation, bound.head.cca.refine(correlation)

    outputs = jax.jit(lambda variables: model.network.apply(variables, method=compute_stages))(model.variables)
    for name, value in zip(("backbone_map", "scr_map", "correlation", "refined_correlation"), outputs, strict=True):
        np.testing.assert_allclose(value, expected[name], rtol=1e-4, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("shot", [1, 2])
def test_logits(reference, shot):
    model, images, expected = reference
    support = images[: 3 * shot].reshape(shot, 3, 84, 84, 3).swapaxes(0, 1)
    logits = model.episode_logits(support, images[6:12], preprocess=False)
    np.testing.assert_allclose(logits, expected[f"logits_{shot}shot"], rtol=0, atol=2e-5)


def test_training_losses_and_gradients(reference):
    model, images, expected = reference
    query_order = np.array([0, 3, 1, 4, 2, 5])  # the reference interleaves the classes; an episode groups them
    episode = jnp.concatenate([images[:3], images[6:12][query_order]])
    classes = 10 + 10 * jnp.array([0, 1, 2, 0, 0, 1, 1, 2, 2])

    def compute_loss(params):
        variables = {**model.variables, "params": params}
        output = renet.compute_episode_loss(model.network, variables, Task(3, 1, 2), episode, classes, 0.5)
        output = add_ordinary_loss(output, model.network, variables, images[12:], jnp.arange(1, 5))
        return output.loss, output

    gradients, output = jax.jit(jax.grad(compute_loss, has_aux=True))(model.variables["params"])
    np.testing.assert_allclose(output.logits, expected["train_logits"][query_order], rtol=0, atol=2e-5)
    losses = [output.metrics[name] for name in ("episode", "queries", "ordinary")]
    np.testing.assert_allclose(losses, expected["train_losses"], rtol=1e-3, atol=1e-4)
    norms = {}
    for key, gradient in flatten_dict(gradients, sep=".").items():
        for pattern, replacement in importing._RENET_KEYS:
            key = re.sub(pattern, replacement, key)
        norms[key] = np.linalg.norm(gradient.ravel())
    assert set(norms) == set(expected["grad_keys"])
    actual_norms = [norms[key] for key in expected["grad_keys"]]
    np.testing.assert_allclose(actual_norms, expected["grad_norms"], rtol=1e-3, atol=1e-4)
