"""Hub architectures match their references when they are loaded, and when they are exported after training."""

import dataclasses
import json
import re

import huggingface_hub
import jax
import numpy as np
import pytest
from hub_models import REFERENCE_MODELS, compute_reference_features, write_reference_model
from PIL import Image
from safetensors.numpy import load_file, save_file
from samples import make_pattern_images

import fsljax
from fsljax.backbones import Conv4, ViT
from fsljax.network import Network
from fsljax.pretrained.exporting import export_state_dict
from fsljax.serialization import model_file
from fsljax.training import finetuner
from fsljax.transforms.preprocess import Preprocessing

IMAGES = [Image.fromarray(image) for image in make_pattern_images(0, 2, 50)]
# From the keys of transformers to those of timm, apart from the fused attention projection.
TIMM_RENAMES = {
    "registers": [
        ("embeddings.patch_embeddings.projection", "patch_embed.proj"),
        ("embeddings.position_embeddings", "pos_embed"),
        ("embeddings.register_tokens", "reg_token"),
        ("embeddings.cls_token", "cls_token"),
        ("encoder.layer", "blocks"),
        ("attention.output.dense", "attn.proj"),
        (r"layer_scale(\d).lambda1", r"ls\1.gamma"),
        ("layernorm", "norm"),
    ],
    "convnext": [
        ("embeddings.patch_embeddings", "stem.0"),
        ("embeddings.layernorm", "stem.1"),
        ("^layernorm", "head.norm"),
        ("layernorm", "norm"),
        ("encoder.", ""),
        ("downsampling_layer", "downsample"),
        ("layers", "blocks"),
        ("dwconv", "conv_dw"),
        ("pwconv", "mlp.fc"),
        ("layer_scale_parameter", "gamma"),
    ],
}
TIMM_CONFIGS = {
    "registers": {
        "architecture": "vit_small_patch14_reg4_dinov2",
        "model_args": {"embed_dim": 8, "depth": 2, "num_heads": 2, "patch_size": 8, "img_size": 56},
    },
    "convnext": {"architecture": "convnext_tiny", "model_args": {"dims": [4, 6], "depths": [1, 1]}},
}


def assert_features_match(model, reference, processor):
    expected = compute_reference_features(reference, processor(IMAGES, return_tensors="pt")["pixel_values"])
    np.testing.assert_allclose(model.embed(IMAGES, tuned=False), expected, rtol=1e-4, atol=5e-5)


def assert_export_matches(model, reference, processor, directory):
    """Load the exported weights into the class of `reference`, with no missing or unexpected key."""
    tower = getattr(reference, "vision_model", reference)
    tower.config.save_pretrained(directory)
    save_file(export_state_dict(model), directory / "model.safetensors")
    options = {"add_pooling_layer": False} if tower.config.model_type == "vit" else {}
    restored, problems = type(tower).from_pretrained(directory, output_loading_info=True, **options)
    assert not any(problems.values()), problems
    assert_features_match(model, restored, processor)


def convert_to_timm_keys(state, name):
    for key in [key for key in state if ".query." in key]:
        parts = [state.pop(key.replace("query", projection)) for projection in ("query", "key", "value")]
        state[key.replace("attention.attention.query", "attn.qkv")] = np.concatenate(parts)
    for pattern, replacement in TIMM_RENAMES[name]:
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    if name == "registers":  # timm adds the class token's position embedding to the token itself
        del state["embeddings.mask_token"]
        state["cls_token"] = state["cls_token"] + state["pos_embed"][:, :1]
        state["pos_embed"] = state["pos_embed"][:, 1:]
    return state


@pytest.mark.slow
@pytest.mark.parametrize("name", REFERENCE_MODELS)
def test_loading_saving_and_exporting_match_transformers(name, tmp_path):
    reference, processor = write_reference_model(name, tmp_path / "hub")
    model_file.save_model(fsljax.load(tmp_path / "hub"), tmp_path / "saved")
    model = fsljax.load(tmp_path / "saved")
    assert_features_match(model, reference, processor)
    block_layers = model.network.encoder.block_layers
    assert sorted(model.variables["params"]["encoder"]) == sorted(layer for block in block_layers for layer in block)

    changed = dataclasses.replace(model, variables=jax.tree.map(lambda leaf: 0.9 * leaf, model.variables))
    assert_export_matches(changed, reference, processor, tmp_path / "exported")
    assert export_state_dict(model).keys() <= load_file(tmp_path / "hub" / "model.safetensors").keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", TIMM_CONFIGS)
def test_timm_keys_load_and_are_exported(name, tmp_path):
    reference, processor = write_reference_model(name, tmp_path)
    state = convert_to_timm_keys(load_file(tmp_path / "model.safetensors"), name)
    save_file(state | {"head.fc.bias": np.zeros(3, np.float32)}, tmp_path / "model.safetensors")
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.875, "mean": processor.image_mean, "std": processor.image_std}
    (tmp_path / "config.json").write_text(json.dumps(TIMM_CONFIGS[name] | {"pretrained_cfg": settings}))
    model = fsljax.load(tmp_path)
    assert_features_match(model, reference, processor)
    np.testing.assert_equal(export_state_dict(model), state)


@pytest.mark.slow
def test_siglip_is_exported_after_fine_tuning(tmp_path):
    reference, processor = write_reference_model("siglip", tmp_path / "hub")
    model = fsljax.load(tmp_path / "hub")
    images = np.concatenate([make_pattern_images(label, 2, 32) for label in range(2)])
    trained = finetuner.Finetuner(model, images, np.arange(2).repeat(2)).train(np.ones(4, bool), lambda: None)
    tuned = finetuner.interpolate_backbone(model, trained, 1.0)
    assert np.abs(tuned.embed(IMAGES) - model.embed(IMAGES)).max() > 1e-3
    assert_export_matches(tuned, reference, processor, tmp_path / "exported")


@pytest.mark.slow
def test_convnext_is_exported_after_training(class_directories, tmp_path):
    reference, processor = write_reference_model("convnext", tmp_path / "hub")
    overrides = {"data": class_directories, "init": tmp_path / "hub", "batch": 8, "epochs": 1, "checkpoints": 1}
    overrides |= {"eval.episodes": 10, "eval.val_episodes": 10, "eval.shots": 1}
    overrides |= {"eval.tune": False, "eval.pixel_baseline": False}
    fsljax.train(fsljax.load_config("bfau_folder", overrides), tmp_path / "run")
    trained = fsljax.load(tmp_path / "run")
    assert np.abs(trained.embed(IMAGES) - fsljax.load(tmp_path / "hub").embed(IMAGES)).max() > 1e-4
    assert_export_matches(trained, reference, processor, tmp_path / "exported")


def test_token_dropping_keeps_the_class_token_and_the_registers():
    backbone = ViT(registers=4)
    token_indices = np.arange(1 + 4 + 25, dtype=np.float32).reshape(1, -1, 1)
    kept = np.ravel(jax.jit(backbone.drop_tokens)(jax.random.key(0), token_indices))
    assert kept[:5].tolist() == [0, 1, 2, 3, 4]
    assert len(set(kept)) == 5 + 9


def test_trained_resnet12_loads_strictly_under_rfs_keys(tiny_model_directory):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self, input_width, width):
            super().__init__()
            for index, channels in enumerate((input_width, width, width), 1):
                self.add_module(f"conv{index}", nn.Conv2d(channels, width, 3, padding=1, bias=False))
                self.add_module(f"bn{index}", nn.BatchNorm2d(width))
            self.downsample = nn.Sequential(nn.Conv2d(input_width, width, 1, bias=False), nn.BatchNorm2d(width))
            self.relu = nn.LeakyReLU(0.1)

        def forward(self, x):
            y = self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))
            return torch.max_pool2d(self.relu(self.bn3(self.conv3(y)) + self.downsample(x)), 2)

    model = fsljax.load(tiny_model_directory)
    widths = (3, *model.network.encoder.widths)
    reference = nn.Sequential()
    for index in range(1, 5):
        reference.add_module(f"layer{index}", nn.Sequential(Block(widths[index - 1], widths[index])))
    reference.load_state_dict({key: torch.tensor(value) for key, value in export_state_dict(model).items()})
    images = make_pattern_images(0, 2)
    expected = reference.eval()(torch.tensor(np.array(model.preprocessing(images))).permute(0, 3, 1, 2)).mean((2, 3))
    np.testing.assert_allclose(model.embed(images, tuned=False), expected.detach(), rtol=1e-4, atol=1e-5)


def test_export_rejects_a_backbone_without_pytorch_keys():
    model = fsljax.Model(Network(Conv4()), {}, Preprocessing(32, 32, (0.5,) * 3, (0.5,) * 3))
    with pytest.raises(fsljax.UserError, match="Conv4 has no PyTorch key layout"):
        export_state_dict(model)


@pytest.mark.parametrize(("name", "expected_revision"), [("owner/model", None), ("owner/model@v1.0", "v1.0")])
def test_revision_is_requested_and_its_commit_is_recorded(name, expected_revision, tmp_path, monkeypatch):
    snapshot_directory = tmp_path / "0123abcd"
    write_reference_model("siglip", snapshot_directory)
    requests = set()

    def download_file(repository, filename, revision):
        requests.add((repository, revision))
        return snapshot_directory / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    assert fsljax.load(name).provenance.text_source == "owner/model@0123abcd"
    assert requests == {("owner/model", expected_revision)}
