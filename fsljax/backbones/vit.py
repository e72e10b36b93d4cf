"""The vision transformer (Dosovitskiy and others, 2021), with the options that DINOv2 and SigLIP add to it."""

import math
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from ml_collections import ConfigDict

from fsljax.backbones.base import WIDTH_FIELDS, Backbone, Features, Images
from fsljax.errors import UserError
from fsljax.fields import Field, Fields, Range
from fsljax.nn.dense import cast_params
from fsljax.nn.layers import l2_normalize
from fsljax.nn.transformer import AttentionPool, Tokens, TransformerBlock

# The weights of the patch statistics, tuned on natural images. Standard deviations vary less between images than means
# do, so their weight is larger.
_EARLY_MEAN_WEIGHT = 0.3
_LAST_MEAN_WEIGHT = 0.4
_STD_WEIGHT = 1.5
_KEPT_GRID_FRACTION = 0.6  # of the patch grid's height and width, in `drop_tokens`


def compute_bicubic_weights(input_size: int, output_size: int) -> Float[np.ndarray, "output_size input_size"]:
    """Return the matrix of PyTorch's 1-D bicubic resize, which has `a = -0.75` and replicates the edges.

    `jax.image.resize` has `a = -0.5`, which changes the features of pretrained models.
    """
    a = -0.75
    centers = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    taps = np.floor(centers).astype(int)[:, None] + np.arange(-1, 3)
    t = np.abs(taps - centers[:, None])
    tap_weights = np.where(t <= 1, ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4))
    one_hot_taps = np.eye(input_size)[taps.clip(0, input_size - 1)]
    return np.einsum("ot,oti->oi", tap_weights, one_hot_taps).astype(np.float32)


class ViT(Backbone):
    """A vision transformer; by default, ViT-S/16.

    Attributes:
        width: The embedding dimension.
        depth: The number of transformer blocks.
        heads: The number of attention heads.
        hidden: The hidden dimension of each MLP.
        patch: The height and width of a patch, in pixels.
        grid: The height and width of the stored position embeddings, in patches. They are resized to fit the input.
        layer_scale: Whether each residual branch has a learnt scale per channel, as in DINOv2.
        epsilon: The epsilon of layer norm.
        detailed: Whether the features include patch statistics.
        activation: The activation of each MLP, by its name in transformers.
        gated: Whether each MLP is gated. With the activation "silu", that is SwiGLU.
        registers: The number of register tokens (Darcet and others, 2024), which have no position embeddings.
        attention_pool: Whether the feature vector comes from attention pooling, as in SigLIP, with no class token or
            registers. Otherwise it is the normalized class token.
        class_position: Whether the class token has a position embedding.
        antialias: Whether the position embeddings are resized with antialiasing.
        key_layout: The library whose key names its PyTorch weights have: "transformers" or "timm".
    """

    width: int = 384
    depth: int = 12
    heads: int = 6
    hidden: int = 1536
    patch: int = 16
    grid: int = 14
    layer_scale: bool = False
    epsilon: float = 1e-6
    detailed: bool = False
    activation: str = "gelu"
    gated: bool = False
    registers: int = 0
    attention_pool: bool = False
    class_position: bool = True
    antialias: bool = False
    key_layout: str = "transformers"

    precisions: ClassVar[tuple[str, ...]] = ("float32", "bfloat16", "int8")
    fast_in_bfloat16_on_cpu: ClassVar[bool] = True
    fields: ClassVar[Fields] = {**WIDTH_FIELDS, "model.patch": Field(16, Range(2, 64))}

    @nn.nowrap
    def configure(self, model: ConfigDict) -> Self:
        if model.patch > model.size:
            raise UserError(f"config.model.patch, {model.patch}, must be at most model.size, {model.size}.")
        heads = max(1, round(self.heads * model.width))
        width = heads * max(1, round(self.width * model.width / heads))
        return self.clone(width=width, heads=heads, hidden=4 * width, patch=model.patch, grid=model.size // model.patch)

    @property
    def block_layers(self) -> list[tuple[str, ...]]:
        names = [[f"block_{index}"] for index in range(self.depth)]
        names[0] += ["patches", "positions"]
        names[-1] += ["norm"]
        if self.attention_pool:
            names[-1] += ["pool"]
        else:
            names[0] += ["class_token", "register_tokens"] if self.registers else ["class_token"]
        return [tuple(block_names) for block_names in names]

    @property
    def min_size(self) -> int:
        return max(super().min_size, self.patch)

    @property
    def prefix_token_count(self) -> int:
        """The number of tokens before the patches, which are in row-major order: the class token, then registers."""
        return 0 if self.attention_pool else 1 + self.registers

    def _embed_images(self, images: Images) -> Tokens:
        """Embed the patches, add the position embeddings, and prepend the class token and the registers."""
        embedding_init = nn.initializers.normal(0.02)
        prefix = []
        if not self.attention_pool:
            prefix.append(self.param("class_token", embedding_init, (1, 1, self.width)))
        class_position_count = len(prefix) if self.class_position else 0
        positions = self.param("positions", embedding_init, (1, class_position_count + self.grid**2, self.width))
        if class_position_count:
            prefix[0] = prefix[0] + positions[:, :1]
        if self.registers:
            prefix.append(self.param("register_tokens", embedding_init, (1, self.registers, self.width)))

        patches = nn.Conv(self.width, (self.patch, self.patch), self.patch, "VALID", name="patches")(images)
        batch_size, grid_size = patches.shape[:2]
        patches += self._resize_positions(positions[0, class_position_count:], grid_size)
        prefix = [jnp.broadcast_to(tokens, (batch_size, *tokens.shape[1:])) for tokens in prefix]
        return jnp.concatenate([*prefix, patches.reshape(batch_size, grid_size**2, self.width)], axis=1)

    def _resize_positions(self, positions: Float[Array, "patches d"], grid_size: int) -> Float[Array, "h w d"]:
        positions = positions.reshape(self.grid, self.grid, self.width)
        if self.antialias:  # with antialiasing, PyTorch has the same kernel as JAX
            return jax.image.resize(positions, (grid_size, grid_size, self.width), "bicubic")
        resize_matrix = compute_bicubic_weights(self.grid, grid_size)
        return jnp.einsum("ah,bw,hwd->abd", resize_matrix, resize_matrix, positions)

    @property
    def _layer_options(self) -> dict[str, Any]:
        names = ("heads", "hidden", "epsilon", "dtype", "activation", "gated", "layer_scale")
        return {name: getattr(self, name) for name in names}

    def apply_block(self, index: int, x: Array, train: bool) -> Tokens:
        if index == 0:
            x = self._embed_images(x)
        block = self.apply_remat(TransformerBlock)(**self._layer_options, name=f"block_{index}")
        token_count = x.shape[1]
        if index + 1 < self.depth or self.attention_pool:
            return block(x, (0, token_count))
        # Two calls let XLA eliminate the last block's patch outputs when only the class token is used.
        return jnp.concatenate([block(x, (0, 1)), block(x, (1, token_count))], axis=1)

    def make_features(self, penultimate: Tokens, last: Tokens) -> Features:
        norm = nn.LayerNorm(self.epsilon, name="norm")
        patches = norm(last[:, self.prefix_token_count :])
        grid_size = math.isqrt(patches.shape[1])
        feature_map = patches.reshape(last.shape[0], grid_size, grid_size, self.width)
        if self.attention_pool:
            pooled = AttentionPool(**self._layer_options, name="pool")(patches)
            return Features(feature_map, pooled, norm(penultimate).mean(axis=1))
        return Features(feature_map, norm(last[:, 0]), norm(penultimate[:, 0]))

    @property
    def has_patch_statistics(self) -> bool:
        return self.detailed

    def compute_patch_statistics(self, outputs: list[Tokens], features: Features) -> Float[Array, "n _"]:
        """Compute the patch statistics from every block's output.

        They are the mean over patches after the first and the last third of the blocks, and the standard deviation
        after each third. Each is L2-normalized and weighted.
        """
        early = jax.nn.standardize(outputs[(self.depth - 1) // 3][:, self.prefix_token_count :])
        middle = jax.nn.standardize(outputs[(2 * self.depth - 1) // 3][:, self.prefix_token_count :])
        last = jax.lax.collapse(features.map, 1, 3)
        means = [
            _EARLY_MEAN_WEIGHT * l2_normalize(early.mean(axis=1)),
            _LAST_MEAN_WEIGHT * l2_normalize(last.mean(axis=1)),
        ]
        stds = [_STD_WEIGHT * l2_normalize(patches.std(axis=1)) for patches in (early, middle, last)]
        return jnp.concatenate(means + stds, axis=-1)

    @nn.nowrap
    def drop_tokens(self, key: PRNGKeyArray, x: Tokens) -> Float[Array, "n _ d"]:
        """Keep the prefix tokens and a random subset of about a third of the patches, whose size is a square number."""
        prefix_count = self.prefix_token_count
        grid_size = math.isqrt(x.shape[1] - prefix_count)
        kept_patch_count = round(_KEPT_GRID_FRACTION * grid_size) ** 2
        # `top_k` breaks ties by the lowest index, so the prefix tokens stay first and in order.
        priorities = jax.random.uniform(key, x.shape[:2]).at[:, :prefix_count].set(2)
        _, indices = jax.lax.top_k(priorities, prefix_count + kept_patch_count)
        return jnp.take_along_axis(x, indices[..., None], axis=1)

    @property
    def activation_dtype(self) -> str:
        return "float32"

    @nn.nowrap
    def cast_params(self, params: dict[str, Any]) -> dict[str, Any]:
        return cast_params(params, self.dtype)
