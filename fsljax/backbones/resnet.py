"""ResNet (He and others, 2016), and readers for its timm and transformers configs."""

import flax.linen as nn
from jaxtyping import Array, Float

from fsljax.backbones.base import ConvolutionalBackbone, Maps, PretrainedSpec
from fsljax.backbones.hub_config import Config, ConfigReader, get_supported, read_preprocessing, read_timm_preprocessing
from fsljax.nn.layers import ConvNorm

_BOTTLENECK_EXPANSION = 4  # the ratio of a bottleneck unit's output channels to its inner channels
_TIMM_DEPTHS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


class ResidualUnit(nn.Module):
    """A basic or bottleneck residual unit.

    Attributes:
        width: The number of output channels.
        stride: The stride of the first 3x3 convolution and of the shortcut.
        bottleneck: Whether to use 1x1, 3x3 and 1x1 convolutions instead of two 3x3 convolutions.
    """

    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: Float[Array, "n h w c"], train: bool) -> Float[Array, "n H W C"]:
        if self.bottleneck:
            inner_width = max(1, self.width // _BOTTLENECK_EXPANSION)
            y = ConvNorm(inner_width, kernel_size=1, slope=0, name="conv1")(x, train)
            y = ConvNorm(inner_width, slope=0, stride=self.stride, name="conv2")(y, train)
            y = ConvNorm(self.width, kernel_size=1, name="conv3")(y, train)
        else:
            y = ConvNorm(self.width, slope=0, stride=self.stride, name="conv1")(x, train)
            y = ConvNorm(self.width, name="conv2")(y, train)
        if self.stride > 1 or x.shape[-1] != self.width:
            x = ConvNorm(self.width, kernel_size=1, stride=self.stride, name="shortcut")(x, train)
        return nn.relu(x + y)


class ResNet(ConvolutionalBackbone):
    """A ResNet of any depth; by default, ResNet-18 for small images.

    Each stage counts as one block for `frozen`, and the stem is part of the first.

    Attributes:
        widths: The number of output channels of each stage.
        depths: The number of residual units in each stage.
        bottleneck: Whether to use bottleneck units.
        imagenet_stem: Whether to start with a strided 7x7 convolution and max pooling instead of a 3x3 convolution.
            That stem downsamples by 4, which would reduce a 32 px image to a final map of 1x1.
        key_layout: The library whose key names its PyTorch weights have: "timm" or "transformers".
    """

    widths: tuple[int, ...] = (64, 128, 256, 512)
    depths: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False
    imagenet_stem: bool = False
    key_layout: str = "timm"

    @property
    def block_layers(self) -> list[tuple[str, ...]]:
        stages = [self._get_unit_names(index) for index in range(len(self.depths))]
        return [("conv1", *stages[0]), *stages[1:]]

    @nn.nowrap
    def _get_unit_names(self, stage_index: int) -> tuple[str, ...]:
        return tuple(f"layer{stage_index + 1}_{unit_index}" for unit_index in range(self.depths[stage_index]))

    def _apply_stem(self, x: Maps, train: bool) -> Maps:
        width = max(1, self.widths[0] // _BOTTLENECK_EXPANSION) if self.bottleneck else self.widths[0]
        if not self.imagenet_stem:
            return ConvNorm(width, slope=0, name="conv1")(x, train)
        x = ConvNorm(width, kernel_size=7, slope=0, stride=2, name="conv1")(x, train)
        return nn.max_pool(x, window_shape=(3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))

    def apply_block(self, index: int, x: Maps, train: bool) -> Maps:
        if index == 0:
            x = self._apply_stem(x, train)
        for unit_index, name in enumerate(self._get_unit_names(index)):
            stride = 2 if index > 0 and unit_index == 0 else 1
            x = self.apply_remat(ResidualUnit)(self.widths[index], stride, self.bottleneck, name=name)(x, train)
        return x


def read_timm_resnet_config(config: Config, read_config: ConfigReader) -> PretrainedSpec | None:
    """Build the spec of timm's resnet18 or resnet50.

    Args:
        config: The content of the model's config.json.
        read_config: Unused, because timm stores the preprocessing in config.json.

    Returns:
        The spec, or None for any other architecture.

    Raises:
        ConfigError: If a setting is unsupported.
    """
    architecture = config.get("architecture")
    if architecture not in _TIMM_DEPTHS:
        return None
    # These change the computation without changing the weights' keys or shapes.
    model_args = config.get("model_args", {})
    get_supported(model_args, "act_layer", ["relu"], "relu")
    get_supported(model_args, "output_stride", [32], 32)

    bottleneck = architecture == "resnet50"
    expansion = _BOTTLENECK_EXPANSION if bottleneck else 1
    widths = tuple(width * expansion for width in ResNet.widths)
    backbone = ResNet(widths=widths, depths=_TIMM_DEPTHS[architecture], bottleneck=bottleneck, imagenet_stem=True)
    return PretrainedSpec(backbone, read_timm_preprocessing(config, uncropped_size=224))


def read_transformers_resnet_config(config: Config, read_config: ConfigReader) -> PretrainedSpec | None:
    """Build the spec of a transformers ResNet.

    Args:
        config: The content of the model's config.json.
        read_config: Reads the model's other JSON files by name.

    Returns:
        The spec, or None if `model_type` is not "resnet".

    Raises:
        ConfigError: If a setting is unsupported.
    """
    if config.get("model_type") != "resnet":
        return None
    get_supported(config, "num_channels", [3], 3)
    get_supported(config, "hidden_act", ["relu"], "relu")
    for key in ("downsample_in_first_stage", "downsample_in_bottleneck"):
        get_supported(config, key, [False], False)
    bottleneck = config["layer_type"] == "bottleneck"
    widths = tuple(config["hidden_sizes"])
    stem_width = widths[0] // _BOTTLENECK_EXPANSION if bottleneck else widths[0]
    get_supported(config, "embedding_size", [stem_width], 64)

    depths = tuple(config["depths"])
    backbone = ResNet(
        widths=widths, depths=depths, bottleneck=bottleneck, imagenet_stem=True, key_layout="transformers"
    )
    return PretrainedSpec(backbone, read_preprocessing(read_config, 224))
