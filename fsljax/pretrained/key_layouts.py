"""The PyTorch key of each backbone variable. Loading and exporting read the same tables."""

from fsljax.backbones import Backbone, ConvNeXt, ResNet, ResNet12, ViT
from fsljax.errors import UserError
from fsljax.nn import torch_keys
from fsljax.nn.torch_keys import Renames

_COMMON: Renames = [(r"^encoder\.", ""), (r"\.(kernel|scale)$", ".weight")]
_TRANSFORMERS_COMMON: Renames = [
    *_COMMON,
    (r"\.(query|key|value)", r".attention.attention.\1"),
    (r"\.out\.", ".attention.output.dense."),
    (r"^block_(\d+)", r"encoder.layer.\1"),
    (r"^patches", "embeddings.patch_embeddings.projection"),
    (r"^class_token", "embeddings.cls_token"),
    (r"^register_tokens", "embeddings.register_tokens"),
    (r"^positions", "embeddings.position_embeddings"),
    (r"^norm", "layernorm"),
]
_DINOV2: Renames = [*_TRANSFORMERS_COMMON, (r"\.fc", ".mlp.fc"), (r"\.gain(\d)", r".layer_scale\1.lambda1")]
_DINOV2_SWIGLU: Renames = [*_DINOV2, (r"\.fc1", ".weights_in"), (r"\.fc2", ".weights_out")]
_TRANSFORMERS_VIT: Renames = [
    *_TRANSFORMERS_COMMON,
    (r"\.fc1", ".intermediate.dense"),
    (r"\.fc2", ".output.dense"),
    (r"\.norm1", ".layernorm_before"),
    (r"\.norm2", ".layernorm_after"),
]
_PROJECTIONS = ("query", "key", "value")
_TIMM_VIT: Renames = [
    *_COMMON,
    *((rf"\.{name}\.(\w+)$", rf".attn.qkv.\1[{index}]") for index, name in enumerate(_PROJECTIONS)),
    (r"\.out\.", ".attn.proj."),
    (r"\.fc", ".mlp.fc"),
    (r"\.gain(\d)", r".ls\1.gamma"),
    (r"^block_", "blocks."),
    (r"^patches", "patch_embed.proj"),
    (r"^class_token", "cls_token"),
    (r"^register_tokens", "reg_token"),
    (r"^positions", "pos_embed"),
]
_SIGLIP_COMMON: Renames = [
    *_COMMON,
    (r"^(block_\d+)\.(q|k|v)(uery|ey|alue)\.", r"\1.self_attn.\2_proj."),
    (r"^(block_\d+)\.out\.", r"\1.self_attn.out_proj."),
    (r"^(block_\d+)\.norm", r"\1.layer_norm"),
    (r"\.fc", ".mlp.fc"),
    (r"^block_", "encoder.layers."),
]
_SIGLIP_VISION: Renames = [
    *_SIGLIP_COMMON,
    *((rf"^pool\.{name}\.(\w+)$", rf"pool.attention.in_proj_\1[{index}]") for index, name in enumerate(_PROJECTIONS)),
    (r"^pool\.out", "pool.attention.out_proj"),
    (r"^pool\.norm2", "pool.layernorm"),
    (r"^pool", "head"),
    (r"^patches", "embeddings.patch_embedding"),
    (r"^positions", "embeddings.position_embedding.weight[None]"),
    (r"^norm", "post_layernorm"),
    (r"^", "vision_model."),
]
_TIMM_CONVNEXT: Renames = [
    *_COMMON,
    (r"^(stage\w+)\.(weight|bias)$", r"\1.conv_dw.\2"),
    (r"\.fc", ".mlp.fc"),
    (r"\.gain", ".gamma"),
    (r"^stage(\d+)_", r"stages.\1.blocks."),
    (r"^downsample0", "stem.0"),
    (r"^downsample_norm0", "stem.1"),
    (r"^downsample_norm(\d+)", r"stages.\1.downsample.0"),
    (r"^downsample(\d+)", r"stages.\1.downsample.1"),
    (r"^norm", "head.norm"),
]
_TRANSFORMERS_CONVNEXT: Renames = [
    *_COMMON,
    (r"^(stage\w+)\.(weight|bias)$", r"\1.dwconv.\2"),
    (r"\.fc", ".pwconv"),
    (r"\.gain", ".layer_scale_parameter"),
    (r"\bnorm\.", "layernorm."),
    (r"^stage(\d+)_", r"encoder.stages.\1.layers."),
    (r"^downsample0", "embeddings.patch_embeddings"),
    (r"^downsample_norm0", "embeddings.layernorm"),
    (r"^downsample_norm(\d+)", r"encoder.stages.\1.downsampling_layer.0"),
    (r"^downsample(\d+)", r"encoder.stages.\1.downsampling_layer.1"),
]
SIGLIP_TEXT: Renames = [
    *_SIGLIP_COMMON,
    (r"^(token|position)s$", r"embeddings.\1_embedding.weight"),
    (r"^norm", "final_layer_norm"),
    (r"^", "text_model."),
]


def get_renames(backbone: Backbone) -> Renames:
    """Return the mapping from the variables of a `Network` with this `backbone` to their PyTorch keys.

    Args:
        backbone: Its `key_layout` selects the library. A ResNet-12 has RFS's keys.

    Returns:
        The renames for `torch_keys`.

    Raises:
        UserError: If the architecture has no PyTorch counterpart.
    """
    match backbone:
        case ViT(key_layout="timm"):
            return _TIMM_VIT
        case ViT(attention_pool=True):
            return _SIGLIP_VISION
        case ViT(layer_scale=True):
            return _DINOV2_SWIGLU if backbone.gated else _DINOV2
        case ViT():
            return _TRANSFORMERS_VIT
        case ConvNeXt():
            return _TIMM_CONVNEXT if backbone.key_layout == "timm" else _TRANSFORMERS_CONVNEXT
        case ResNet(key_layout="transformers"):
            return _make_transformers_resnet_renames(len(backbone.depths))
        case ResNet() | ResNet12():
            return torch_keys.make_resnet_renames("")
    raise UserError(
        f"{type(backbone).__name__} has no PyTorch key layout. Supported: ViT, ConvNeXt, ResNet and ResNet12."
    )


def _make_transformers_resnet_renames(stage_count: int) -> Renames:
    def make_layer_renames(flax_pattern: str, prefix: str) -> Renames:
        return torch_keys.make_conv_norm_renames(flax_pattern, f"{prefix}.convolution", f"{prefix}.normalization")

    renames = list(make_layer_renames(r"encoder\.conv1", "embedder.embedder"))
    for stage_index in range(stage_count):
        flax_unit = rf"encoder\.layer{stage_index + 1}_(\d+)"
        torch_unit = rf"encoder.stages.{stage_index}.layers.\1"
        renames += make_layer_renames(rf"{flax_unit}\.shortcut", f"{torch_unit}.shortcut")
        for layer_index in range(3):
            renames += make_layer_renames(rf"{flax_unit}\.conv{layer_index + 1}", f"{torch_unit}.layer.{layer_index}")
    return renames
