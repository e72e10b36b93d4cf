"""The public transforms and ResNet-12 work in a user's own optax loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from samples import make_pattern_images

from fsljax.backbones import ResNet12
from fsljax.transforms import Augmentation, Preprocessing, add_views, augment_images, sample_pairs


@pytest.mark.slow
def test_optax_loop_reduces_the_loss():
    class_count = 4
    pair_count = 8
    images = jnp.concatenate([make_pattern_images(label, 8) for label in range(class_count)])
    labels = np.arange(class_count).repeat(8)
    preprocessing = Preprocessing(size=16, resize=16, mean=(0.5,) * 3, std=(0.25,) * 3)
    backbone = ResNet12(widths=(8, class_count), dropout=0.1)
    optimizer = optax.adam(0.02)
    init_key, sample_key, train_key = jax.random.split(jax.random.key(0), 3)

    @jax.jit
    def train_step(params, batch_stats, optimizer_state, step):
        augment_key, view_key, dropout_key = jax.random.split(jax.random.fold_in(train_key, step), 3)
        indices = sample_pairs(sample_key, step, pair_count, np.bincount(labels), len(labels)).ravel()
        aspect_ratios = jnp.ones(len(indices))
        inputs = augment_images(augment_key, images[indices], aspect_ratios, Augmentation("padded"), preprocessing)
        views, _ = add_views(view_key, inputs.reshape(pair_count, 2, 16, 16, 3), "rotation", extra_views=1)
        targets = jnp.asarray(labels)[indices].repeat(2)

        def compute_loss(params):
            features, updates = backbone.apply(
                {"params": params, "batch_stats": batch_stats},
                views.reshape(-1, 16, 16, 3),
                train=True,
                rngs={"dropout": dropout_key},
                mutable=["batch_stats"],
            )
            loss = optax.softmax_cross_entropy_with_integer_labels(features.pooled, targets).mean()
            return loss, updates["batch_stats"]

        (loss, batch_stats), gradients = jax.value_and_grad(compute_loss, has_aux=True)(params)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return optax.apply_updates(params, updates), batch_stats, optimizer_state, loss

    variables = jax.jit(backbone.init)(init_key, preprocessing(images[:1]))
    state = (variables["params"], variables["batch_stats"], optimizer.init(variables["params"]))
    losses = []
    for step in range(40):
        *state, loss = train_step(*state, step)
        losses.append(float(loss))
    assert np.mean(losses[-5:]) < 0.5 * losses[0]
