"""Settings in a hub model's JSON files are applied as in transformers, or rejected by name."""

import json

import numpy as np
import pytest
from PIL import Image
from samples import make_pattern_images

import fsljax

SMALL_VIT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.5}
ARCHITECTURES = {
    "dinov2": SMALL_VIT | {"image_size": 28, "patch_size": 14},
    "vit": SMALL_VIT | {"image_size": [32, 32], "patch_size": [16, 16], "intermediate_size": 8},
    "resnet": {"embedding_size": 4, "hidden_sizes": [16, 24], "depths": [1, 2]},
}
NORMALIZATION = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
# The name of transformers' Pillow-based processor class, without its suffix.
PROCESSORS = {"dinov2": "Bit", "vit": "ViT", "resnet": "ViT"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "config_overrides", "processor_config"),
    [
        ("dinov2", {}, NORMALIZATION),
        ("dinov2", {"hidden_act": "relu"}, {}),
        ("dinov2", {"hidden_act": "quick_gelu"}, NORMALIZATION | {"do_normalize": False, "resample": 1}),
        ("vit", {"hidden_act": "gelu_new"}, {"image_mean": 0.3, "image_std": 0.2, "resample": 0}),
        ("vit", {"hidden_act": "silu"}, NORMALIZATION | {"do_rescale": False}),
        ("vit", {}, {"rescale_factor": 1 / 127.5}),
        ("resnet", {}, NORMALIZATION),
    ],
    ids=str,
)
def test_features_match_transformers(model_type, config_overrides, processor_config, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **ARCHITECTURES[model_type], **config_overrides)
    reference = transformers.AutoModel.from_config(config).eval()
    reference.save_pretrained(tmp_path)
    class_name = f"{PROCESSORS[model_type]}ImageProcessor"
    (tmp_path / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": class_name} | processor_config)
    )

    images = [Image.fromarray(image) for image in make_pattern_images(0, 2, 50)]
    size = 32 if model_type == "vit" else 224
    processor = getattr(transformers, f"{class_name}Pil")(**processor_config)
    inputs = processor(images, size={"height": size, "width": size}, do_center_crop=False, return_tensors="pt")
    with torch.no_grad():
        outputs = reference(inputs["pixel_values"].float()).last_hidden_state
    expected = outputs.mean((2, 3)) if model_type == "resnet" else outputs[:, 0]
    np.testing.assert_allclose(fsljax.load(tmp_path).embed(images), expected, atol=5e-5)


@pytest.mark.parametrize(
    ("model_type", "config_overrides", "processor_config", "message"),
    [
        ("dinov2", {"hidden_act": "mish"}, {}, "hidden_act='mish'"),
        ("dinov2", {"model_type": "swin"}, {}, "model_type 'swin'"),
        ("dinov2", {"model_type": "siglip", "vision_config": {"vision_use_head": False}}, {}, "vision_use_head"),
        ("dinov2", {"model_type": "convnext"}, {}, "patch_size=14"),
        ("dinov2", {}, {"image_mean": [0.5, 0.5]}, "image_mean"),
        ("dinov2", {}, {"resample": 5}, "resample=5"),
        ("vit", {"image_size": [32, 64]}, NORMALIZATION, r"image_size=\[32, 64\]"),
        ("vit", {"num_channels": 1}, NORMALIZATION, "num_channels=1"),
        ("vit", {}, None, "preprocessor_config.json.*is missing"),
        ("vit", {}, {}, "lack the key 'image_mean'"),
        ("vit", {}, NORMALIZATION, r"lacks model\.safetensors"),
        ("resnet", {"hidden_act": "silu"}, NORMALIZATION, "hidden_act='silu'"),
    ],
    ids=str,
)
def test_error_names_the_unsupported_setting(model_type, config_overrides, processor_config, message, tmp_path):
    config = {"model_type": model_type, "mlp_ratio": 4, "layer_norm_eps": 1e-6, **ARCHITECTURES[model_type]}
    (tmp_path / "config.json").write_text(json.dumps(config | config_overrides))
    if processor_config is not None:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor_config))
    with pytest.raises(fsljax.UserError, match=message):
        fsljax.load(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "vit_base_patch16_clip_224"}, "architecture 'vit_base_patch16_clip_224'"),
        ({"architecture": "vit_giant_patch14_224"}, "architecture 'vit_giant_patch14_224'"),
        ({"architecture": "vit_base_patch16_224", "global_pool": "avg"}, "global_pool='avg'"),
        ({"architecture": "convnext_tiny", "model_args": {"act_layer": "relu"}}, "model_args act_layer"),
        ({"architecture": "convnext_tiny", "pretrained_cfg": {"crop_mode": "border"}}, "crop_mode='border'"),
    ],
    ids=str,
)
def test_error_names_the_unsupported_timm_setting(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(fsljax.UserError, match=message):
        fsljax.load(tmp_path)
