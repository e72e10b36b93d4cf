"""The backbone interface: a sequence of blocks, of which the first few may be frozen."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from ml_collections import ConfigDict

from fsljax.backbones.hub_config import Config, ConfigReader
from fsljax.errors import UserError
from fsljax.fields import Field, Fields, Range
from fsljax.transforms.preprocess import Preprocessing

Images = Float[Array, "n size size 3"]  # resized and normalised
Maps = Float[Array, "n _ _ _"]

WIDTH_FIELDS = {"model.width": Field(1.0, Range(0.01, 8))}


class Features(NamedTuple):
    """The outputs of a backbone. Compiled code computes only the fields that its caller reads.

    Attributes:
        map: The last feature map; for a transformer, its patch tokens.
        pooled: One vector per image.
        penultimate: The pooled output of the block before the last.
        patch_statistics: Patch statistics, which keep the textures and small objects that `pooled` loses.
    """

    map: Float[Array, "n h w c"]
    pooled: Float[Array, "n d"]
    penultimate: Float[Array, "n e"]
    patch_statistics: Float[Array, "n _"] | None = None


def average_pool(maps: Float[Array, "... h w c"]) -> Float[Array, "... c"]:
    """Return the mean over positions, in float32."""
    return maps.mean(axis=(-3, -2), dtype=jnp.float32)


class Backbone(nn.Module):
    """The base class of backbones. A subclass defines `block_layers` and `apply_block`.

    Its own attributes must be JSON values or tuples, since they are stored with the model.

    Attributes:
        dtype: The precision of its arithmetic. Parameters stay in float32.
        recompute: Whether the backward pass recomputes activations, to save memory.
        frozen: The number of leading blocks that keep their weights and statistics during training.
        past_frozen: Whether its input is the output of the last frozen block, instead of images.
    """

    dtype: str = "float32"
    recompute: bool = False
    frozen: int = 0
    past_frozen: bool = False

    fields: ClassVar[Fields] = {}  # the config fields that `configure` reads
    benefits_from_root: ClassVar[bool] = False  # a signed square root improves its features
    supports_any_size: ClassVar[bool] = True  # the feature length does not depend on the image size
    precisions: ClassVar[tuple[str, ...]] = ("float32", "bfloat16")
    fast_in_bfloat16_on_cpu: ClassVar[bool] = False  # XLA has bfloat16 matrix products there, but no convolutions

    @property
    def block_layers(self) -> list[tuple[str, ...]]:
        """For each block, the names of its submodules and parameters."""
        raise NotImplementedError

    def apply_block(self, index: int, x: Array, train: bool) -> Array:
        """Run block `index` on the output of the previous block. It may create submodules, as under `nn.compact`."""
        raise NotImplementedError

    def make_features(self, penultimate: Maps, last: Maps) -> Features:
        """Build the `Features` from the outputs of the last two blocks. The default is average pooling."""
        return Features(last, average_pool(last), average_pool(penultimate))

    @property
    def min_size(self) -> int:
        """The smallest image size, in pixels, that it accepts."""
        return 16

    @property
    def frozen_layer_names(self) -> set[str]:
        return {name for block in self.block_layers[: self.frozen] for name in block}

    @property
    def default_frozen_count(self) -> int:
        """The number of blocks that stay frozen when a pretrained backbone is fine-tuned."""
        return len(self.block_layers) * 2 // 3

    @property
    def activation_dtype(self) -> str:
        return self.dtype

    @property
    def has_patch_statistics(self) -> bool:
        return False

    def compute_patch_statistics(self, outputs: list[Array], features: Features) -> Float[Array, "n _"]:
        """Compute the patch statistics from the `outputs` of all blocks."""
        raise NotImplementedError

    @nn.nowrap
    def configure(self, model: ConfigDict) -> Self:
        """Return a copy with the values of its `fields` in `model`, the section of a config."""
        return self

    @nn.nowrap
    def cast_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return `params` in the form that is fastest for inference."""
        return params

    @nn.nowrap
    def drop_tokens(self, key: PRNGKeyArray, x: Float[Array, "n ..."]) -> Float[Array, "n ..."]:
        """Return a random subset of a block's output that suffices for fine-tuning. The default keeps everything."""
        return x

    @nn.nowrap
    def apply_remat(self, layer: type[nn.Module]) -> Any:
        """Wrap `layer`, which is called as `(x, static argument)`, in `nn.remat` if `recompute` is set."""
        return nn.remat(layer, static_argnums=(2,)) if self.recompute else layer

    @nn.compact
    def __call__(self, x: Float[Array, "n ..."], train: bool = False, only_frozen: bool = False) -> Any:
        """Return the `Features` of normalised images `x`, or with `only_frozen` the last frozen block's output."""
        if not self.past_frozen and (x.ndim != 4 or x.shape[-1] != 3 or not jnp.issubdtype(x.dtype, jnp.floating)):
            raise UserError(
                f"{type(self).__name__}: x must be Float[n, height, width, 3]. Got {x.dtype}{list(x.shape)}."
            )
        start = self.frozen if self.past_frozen else 0
        stop = self.frozen if only_frozen else len(self.block_layers)
        outputs = [x.astype(self.activation_dtype)]
        for index in range(start, stop):
            outputs.append(self.apply_block(index, outputs[-1], train and index >= self.frozen))
        if only_frozen:
            return outputs[-1]
        features = self.make_features(outputs[max(len(outputs) - 2, 0)], outputs[-1])
        if self.has_patch_statistics and not self.past_frozen:
            return features._replace(patch_statistics=self.compute_patch_statistics(outputs[1:], features))
        return features


class ConvolutionalBackbone(Backbone):
    """A backbone whose blocks have `widths` channels, which `model.width` multiplies."""

    widths: tuple[int, ...] = ()

    fields: ClassVar[Fields] = WIDTH_FIELDS

    @nn.nowrap
    def configure(self, model: ConfigDict) -> Self:
        return self.clone(widths=tuple(max(1, round(width * model.width)) for width in self.widths))


class PretrainedSpec(NamedTuple):
    backbone: Backbone
    preprocessing: Preprocessing


# Takes a hub model's config.json and a reader of its other JSON files. Returns None for another architecture.
Reader = Callable[[Config, ConfigReader], PretrainedSpec | None]
