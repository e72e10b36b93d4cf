"""ConvNeXt (Liu and others, 2022), and readers for its timm and transformers configs."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from fsljax.backbones import hub_config
from fsljax.backbones.base import ConvolutionalBackbone, Features, Maps, PretrainedSpec, average_pool
from fsljax.backbones.hub_config import Config, ConfigReader, get_supported
from fsljax.errors import UserError
from fsljax.nn.dense import Dense, cast_params
from fsljax.nn.depthwise import convolve_depthwise

_STEM_STRIDE = 4
_KERNEL_SIZE = 7
_MLP_EXPANSION = 4
_EPSILON = 1e-6
_INITIAL_LAYER_SCALE = 1e-6
# (width of the first stage, depth of the third stage)
_TIMM_VARIANTS = {
    "convnext_tiny": (96, 9),
    "convnext_small": (96, 27),
    "convnext_base": (128, 27),
    "convnext_large": (192, 27),
    "convnext_xlarge": (256, 27),
}


class ConvNeXtUnit(nn.Module):
    """A residual unit: a depthwise convolution, layer norm, an MLP and a scale per channel.

    Attributes:
        dtype: The precision of the MLP's matrix products. The residual stream stays in float32.
    """

    dtype: str

    @nn.compact
    def __call__(self, x: Float[Array, "n h w c"], train: bool) -> Float[Array, "n h w c"]:
        width = x.shape[-1]
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (_KERNEL_SIZE, _KERNEL_SIZE, 1, width))
        y = convolve_depthwise(x, kernel) + self.param("bias", nn.initializers.zeros, (width,))
        y = nn.LayerNorm(_EPSILON, name="norm")(y)
        y = nn.gelu(Dense(_MLP_EXPANSION * width, self.dtype, name="fc1")(y), approximate=False)
        y = Dense(width, self.dtype, name="fc2")(y)
        return x + self.param("gain", nn.initializers.constant(_INITIAL_LAYER_SCALE), (width,)) * y


class PooledLayerNorm(nn.Module):
    """Layer norm of a map with the statistics of its spatial mean, so that it commutes with average pooling.

    Attributes:
        epsilon: Added to the variance.
    """

    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n h w c"]:
        pooled = average_pool(x)[:, None, None]
        inverse_std = jax.lax.rsqrt(pooled.var(axis=-1, keepdims=True) + self.epsilon)
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return (x - pooled.mean(axis=-1, keepdims=True)) * inverse_std * scale + bias


class ConvNeXt(ConvolutionalBackbone):
    """A ConvNeXt; by default, ConvNeXt-T. Its feature vector is the layer norm of the last stage's spatial mean.

    Each stage counts as one block for `frozen`, with the downsampling layer before it.

    Attributes:
        widths: The number of channels of each stage.
        depths: The number of residual units in each stage.
        epsilon: The epsilon of the final layer norm.
        key_layout: The library whose key names its PyTorch weights have: "timm" or "transformers".
    """

    widths: tuple[int, ...] = (96, 192, 384, 768)
    depths: tuple[int, ...] = (3, 3, 9, 3)
    epsilon: float = _EPSILON
    key_layout: str = "timm"

    fast_in_bfloat16_on_cpu: ClassVar[bool] = True

    @property
    def block_layers(self) -> list[tuple[str, ...]]:
        stages = [
            (f"downsample{index}", f"downsample_norm{index}", *self._get_unit_names(index))
            for index in range(len(self.depths))
        ]
        return [*stages[:-1], (*stages[-1], "norm")]

    @nn.nowrap
    def _get_unit_names(self, stage_index: int) -> list[str]:
        return [f"stage{stage_index}_{unit_index}" for unit_index in range(self.depths[stage_index])]

    @property
    def min_size(self) -> int:
        return max(super().min_size, _STEM_STRIDE * 2 ** (len(self.depths) - 1))

    @property
    def activation_dtype(self) -> str:
        return "float32"

    def apply_block(self, index: int, x: Maps, train: bool) -> Maps:
        if index == 0 and min(x.shape[1:3]) < self.min_size:
            raise UserError(f"This ConvNeXt needs a size of at least {self.min_size} px, not {min(x.shape[1:3])}.")
        stride = 2 if index else _STEM_STRIDE
        downsample = nn.Conv(self.widths[index], (stride, stride), stride, "VALID", name=f"downsample{index}")
        norm = nn.LayerNorm(_EPSILON, name=f"downsample_norm{index}")
        x = downsample(norm(x)) if index else norm(downsample(x))
        for name in self._get_unit_names(index):
            x = self.apply_remat(ConvNeXtUnit)(self.dtype, name=name)(x, train)
        return x

    def make_features(self, penultimate: Maps, last: Maps) -> Features:
        return super().make_features(penultimate, PooledLayerNorm(self.epsilon, name="norm")(last))

    @nn.nowrap
    def cast_params(self, params: dict[str, Any]) -> dict[str, Any]:
        return cast_params(params, self.dtype)


def read_timm_convnext_config(config: Config, read_config: ConfigReader) -> PretrainedSpec | None:
    """Build the spec of a timm ConvNeXt. This is a `base.Reader`."""
    if config.get("architecture") not in _TIMM_VARIANTS:
        return None
    get_supported(config, "global_pool", ["avg"], "avg")
    first_width, third_depth = _TIMM_VARIANTS[config["architecture"]]
    defaults = {"dims": [first_width * 2**index for index in range(4)], "depths": [3, 3, third_depth, 3]}
    arguments = hub_config.read_timm_arguments(config, defaults)
    backbone = ConvNeXt(widths=tuple(arguments["dims"]), depths=tuple(arguments["depths"]))
    return PretrainedSpec(backbone, hub_config.read_timm_preprocessing(config))


def read_transformers_convnext_config(config: Config, read_config: ConfigReader) -> PretrainedSpec | None:
    """Build the spec of a transformers ConvNeXt. This is a `base.Reader`."""
    if config.get("model_type") != "convnext":
        return None
    get_supported(config, "num_channels", [3], 3)
    get_supported(config, "hidden_act", ["gelu"], "gelu")
    get_supported(config, "patch_size", [_STEM_STRIDE], _STEM_STRIDE)
    backbone = ConvNeXt(
        widths=tuple(config["hidden_sizes"]),
        depths=tuple(config["depths"]),
        epsilon=config["layer_norm_eps"],
        key_layout="transformers",
    )
    return PretrainedSpec(backbone, hub_config.read_cropped_preprocessing(read_config))
