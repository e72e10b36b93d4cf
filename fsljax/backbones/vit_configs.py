"""Readers that configure `ViT` as a hub model. Each is a `base.Reader`, and raises ConfigError if unsupported."""

import math
import re
from typing import Any

from fsljax.backbones import hub_config
from fsljax.backbones.base import PretrainedSpec
from fsljax.backbones.hub_config import DINOV2_PROCESSOR, Config, ConfigReader, get_square_size, get_supported
from fsljax.backbones.vit import ViT
from fsljax.nn.transformer import ACTIVATIONS

# transformers omits default values from the sections of a SigLIP config. These are the same for both towers.
SIGLIP_DEFAULTS: Config = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_TIMM_NAME_PATTERN = (
    r"(?:vit|deit)_(?P<variant>tiny|small|base|large|huge|giant(?=.*dinov2))_patch(?P<patch>\d+)_"
    r"(?:(?P<size>\d+)|(?:reg(?P<registers>4)_)?dinov2)"
)
# (embed_dim, depth, num_heads)
_TIMM_VARIANTS = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
    "giant": (1536, 40, 24),
}
_TIMM_DINOV2_SIZE = 518


def _build_vit(config: Config, hidden_width: int, **options: Any) -> ViT:
    get_supported(config, "num_channels", [3], 3)
    get_supported(config, "qkv_bias", [True], True)
    patch_size = get_square_size(config, "patch_size")
    return ViT(
        width=config["hidden_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        hidden=hidden_width,
        patch=patch_size,
        grid=get_square_size(config, "image_size") // patch_size,
        epsilon=config["layer_norm_eps"],
        detailed=True,
        activation=get_supported(config, "hidden_act", ACTIVATIONS, "gelu"),
        **options,
    )


def _use_swiglu(backbone: ViT) -> ViT:
    """DINOv2 scales the hidden dimension by 2/3, which keeps the parameter count, and rounds up to a multiple of 8."""
    return backbone.clone(gated=True, activation="silu", hidden=8 * math.ceil(backbone.hidden * 2 // 3 / 8))


def read_dinov2_config(config: Config, read_config: ConfigReader) -> PretrainedSpec | None:
    """Build the spec of a transformers DINOv2, with or without registers and SwiGLU."""
    if config.get("model_type") not in ("dinov2", "dinov2_with_registers"):
        return None
    backbone = _build_vit(config, int(config["hidden_size"] * config["mlp_ratio"]), layer_scale=True)
    if config["model_type"] == "dinov2_with_registers":
        backbone = backbone.clone(registers=config["num_register_tokens"], antialias=True)
    if config.get("use_swiglu_ffn"):
        backbone = _use_swiglu(backbone)
    if backbone.registers or backbone.gated:
        return PretrainedSpec(backbone, hub_config.read_cropped_preprocessing(read_config, DINOV2_PROCESSOR))
    # Released results of the plain DINOv2 are on uncropped images.
    return PretrainedSpec(backbone, hub_config.read_preprocessing(read_config, 224, DINOV2_PROCESSOR))


def read_transformers_vit_config(config: Config, read_config: ConfigReader) -> PretrainedSpec | None:
    """Build the spec of a transformers ViT."""
    if config.get("model_type") != "vit":
        return None
    backbone = _build_vit(config, config["intermediate_size"])
    return PretrainedSpec(backbone, hub_config.read_preprocessing(read_config, get_square_size(config, "image_size")))


def read_siglip_config(config: Config, read_config: ConfigReader) -> PretrainedSpec | None:
    """Build the spec of the image tower of a transformers SigLIP."""
    if config.get("model_type") != "siglip":
        return None
    tower = SIGLIP_DEFAULTS | {"image_size": 224, "patch_size": 16} | config.get("vision_config", {})
    get_supported(tower, "vision_use_head", [True], True)
    backbone = _build_vit(tower, tower["intermediate_size"], attention_pool=True)
    return PretrainedSpec(backbone, hub_config.read_preprocessing(read_config, get_square_size(tower, "image_size")))


def read_timm_vit_config(config: Config, read_config: ConfigReader) -> PretrainedSpec | None:
    """Build the spec of timm's ViT, DeiT or DINOv2, whose dimensions follow from the architecture's name."""
    name = re.fullmatch(_TIMM_NAME_PATTERN, config.get("architecture", ""))
    if name is None:
        return None
    get_supported(config, "global_pool", ["token"], "token")
    defaults = dict(zip(("embed_dim", "depth", "num_heads"), _TIMM_VARIANTS[name["variant"]], strict=True))
    defaults |= {"patch_size": int(name["patch"]), "img_size": int(name["size"] or _TIMM_DINOV2_SIZE)}
    arguments = hub_config.read_timm_arguments(config, defaults)
    patch_size = get_square_size(arguments, "patch_size")
    backbone = ViT(
        width=arguments["embed_dim"],
        depth=arguments["depth"],
        heads=arguments["num_heads"],
        hidden=4 * arguments["embed_dim"],
        patch=patch_size,
        grid=get_square_size(arguments, "img_size") // patch_size,
        layer_scale=name.string.endswith("dinov2"),
        detailed=True,
        registers=int(name["registers"] or 0),
        class_position=not name["registers"],
        antialias=True,
        key_layout="timm",
    )
    if name["variant"] == "giant":
        backbone = _use_swiglu(backbone)
    return PretrainedSpec(backbone, hub_config.read_timm_preprocessing(config))
