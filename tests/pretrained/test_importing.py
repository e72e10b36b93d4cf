"""Importing PyTorch checkpoints and loading hub models. Comparisons with PyTorch are skipped without it."""

import argparse
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from unittest import mock

import huggingface_hub
import jax
import numpy as np
import pytest
from hub_models import load_hub_model
from huggingface_hub import errors as hub_errors
from safetensors.numpy import load_file, save_file
from samples import make_pattern_images

import fsljax
from fsljax.pretrained import hub, hub_models, repository


def make_rfs_state(widths=(4, 6, 8, 10)):
    """Return a random ResNet-12 state dictionary with the keys of an RFS checkpoint."""
    rng = np.random.RandomState(0)
    state = {}
    for index, (input_width, width) in enumerate(itertools.pairwise((3, *widths))):
        block = f"layer{index + 1}.0"
        layers = [
            ("conv1", "bn1", input_width, 3),
            ("conv2", "bn2", width, 3),
            ("conv3", "bn3", width, 3),
            ("downsample.0", "downsample.1", input_width, 1),
        ]
        for conv_name, norm_name, input_channels, kernel_size in layers:
            state[f"{block}.{conv_name}.weight"] = rng.normal(0, 0.2, (width, input_channels, kernel_size, kernel_size))
            for leaf in ("weight", "bias", "running_mean", "running_var"):
                state[f"{block}.{norm_name}.{leaf}"] = rng.uniform(0.5, 1, width)
    return {**state, "classifier.weight": np.zeros((64, 10)), "rot_classifier.bias": np.zeros(4)}


@pytest.fixture
def run_import(cli, tmp_path):
    def import_state(state, *options):
        save_file(state, tmp_path / "w.safetensors")
        return cli(
            "import", tmp_path / "w.safetensors", "--trained-on=mini_imagenet", "--out", tmp_path / "model", *options
        )

    return import_state


def test_assumptions_are_printed_and_can_be_overridden(run_import, tmp_path):
    assert "84" in run_import(make_rfs_state()).out
    assert run_import(make_rfs_state(), "--size=32", "--mean=0,0,0").status == 0
    model = fsljax.load(tmp_path / "model")
    assert (model.preprocessing.size, model.preprocessing.resize, model.preprocessing.mean) == (32, 32, (0, 0, 0))
    assert len(model.provenance.base_classes) == 64
    assert "n01532829" in model.provenance.base_classes
    assert run_import(make_rfs_state((4, 6, 8, 12))).assert_error("already holds a model")


def test_error_names_the_invalid_keys(run_import):
    state = make_rfs_state()
    wrong_shape = {"layer2.0.conv2.weight": np.zeros((6, 6, 1, 1))}
    assert run_import(state | wrong_shape).assert_error("layer2.0.conv2.weight", "[6, 6, 1, 1]", "[3, 3, 6, 6]")
    assert run_import(state | {"layer2.0.bn1.bias": np.full(6, np.nan)}).assert_error("layer2.0.bn1.bias", "NaN")
    state["layer1.0.se.fc.0.weight"] = state.pop("layer3.0.bn2.bias")
    assert run_import(state).assert_error("missing keys: layer3.0.bn2.bias", "unexpected keys: layer1.0.se.fc.0.weight")
    assert run_import({"blocks.0.weight": np.zeros(1)}).assert_error("blocks.0.weight")
    assert run_import(make_rfs_state(), "--trained-on=cifar").assert_error("cifar_fs")


def test_pth_files_load_as_weights_only(cli, tmp_path):
    torch = pytest.importorskip("torch")
    state = {key: torch.tensor(value).float() for key, value in make_rfs_state().items()}
    data_parallel_state = {f"module.{key}": value for key, value in state.items()}
    torch.save({"opt": argparse.Namespace(lr=1), "model": data_parallel_state}, tmp_path / "a.pth")
    assert cli("import", tmp_path / "a.pth", "--trained-on=cifar_fs", "--out", tmp_path / "model").status == 0

    functional = torch.nn.functional
    leaky_relu = torch.nn.LeakyReLU(0.1)

    def apply_conv_norm(x, block, conv_name, norm_name):
        x = functional.conv2d(x, state[f"{block}.{conv_name}.weight"], padding="same")
        leaves = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(state[f"{block}.{norm_name}.{leaf}"] for leaf in leaves))

    images = make_pattern_images(0, 2, 32)
    x = torch.tensor((images / 255 - (0.5071, 0.4867, 0.4408)) / (0.2675, 0.2565, 0.2761)).float().permute(0, 3, 1, 2)
    for block in ("layer1.0", "layer2.0", "layer3.0", "layer4.0"):
        y = leaky_relu(apply_conv_norm(x, block, "conv1", "bn1"))
        y = leaky_relu(apply_conv_norm(y, block, "conv2", "bn2"))
        y = apply_conv_norm(y, block, "conv3", "bn3")
        shortcut = apply_conv_norm(x, block, "downsample.0", "downsample.1")
        x = torch.max_pool2d(leaky_relu(y + shortcut), 2)
    np.testing.assert_allclose(fsljax.load(tmp_path / "model").embed(images), x.mean((2, 3)), rtol=1e-4, atol=1e-5)

    torch.save({"model": state, "hook": os.getcwd}, tmp_path / "b.pth")
    result = cli("import", tmp_path / "b.pth", "--trained-on=cifar_fs", "--out", tmp_path / "other")
    assert result.assert_error("weights-only")


def load_timm_weights_in_transformers(transformers, torch, name):
    """Load timm's weights into the transformers ResNet, which differs only in its key names."""
    config = transformers.ResNetConfig()
    if "resnet18" in name:
        config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    network = transformers.ResNetModel(config).eval()
    state = {}
    for key, value in load_file(hub.fetch_file(name, repository.WEIGHTS_FILE)).items():
        key = re.sub(r"^layer(\d)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers", key)
        key = re.sub(r"\.(conv|bn)(\d)", lambda match: f".layer.{int(match[2]) - 1}.{match[1]}1", key)
        key = key.replace("downsample.0", "shortcut.conv1").replace("downsample.1", "shortcut.bn1")
        key = key if key.startswith("encoder") else f"embedder.embedder.{key}"
        state[key.replace("conv1", "convolution").replace("bn1", "normalization")] = torch.tensor(value)
    assert not network.load_state_dict(state, strict=False).missing_keys
    return network


@pytest.mark.parametrize(
    "name",
    [
        hub_models.DEFAULT_MODEL,
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "timm/resnet18.a1_in1k",
                "timm/resnet50.a1_in1k",
                "microsoft/resnet-50",
                "google/vit-base-patch16-224",
            )
        ),
    ],
)
def test_pretrained_backbones_match_pytorch(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = load_hub_model(name)
    images = np.concatenate([make_pattern_images(label, 1, 224) for label in range(2)])
    if name.startswith("timm"):
        reference = load_timm_weights_in_transformers(transformers, torch, name)
    else:
        reference = transformers.AutoModel.from_pretrained(name)
    mean, std = (0.5, 0.5) if name.startswith("google") else ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    with torch.no_grad():
        outputs = reference(torch.tensor((images / 255 - mean) / std).float().permute(0, 3, 1, 2)).last_hidden_state
    if "resnet" in name:
        expected_map = outputs.permute(0, 2, 3, 1)
        expected_pooled = outputs.mean((2, 3))
    else:
        expected_map = outputs[:, 1:]
        expected_pooled = outputs[:, 0]

    @jax.jit
    def compute_features(variables):
        return model.network.apply(variables, model.preprocessing(images), method="extract_features")

    features = compute_features(model.variables)
    for actual, expected in ((features.map, expected_map), (features.pooled, expected_pooled)):
        assert torch.cosine_similarity(torch.tensor(np.array(actual)).flatten(1), expected.flatten(1)).min() > 0.9999
    assert model.provenance.outside_data


def test_offline_with_and_without_cached_weights(tmp_path, class_directories):
    load_hub_model(hub_models.DEFAULT_MODEL)
    script = "import sys; sys.modules['torch'] = None; from fsljax.main import main; sys.exit(main())"
    command = [
        sys.executable,
        "-c",
        script,
        "embed",
        class_directories / "class0" / "0.png",
        "--out",
        tmp_path / "f.npz",
    ]
    offline_environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    assert subprocess.run(command, env=offline_environment).returncode == 0
    assert np.load(tmp_path / "f.npz")["features"].shape == (1, 384)
    empty_cache_environment = {**offline_environment, "HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run(command, env=empty_cache_environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "in a directory" in result.stderr
    assert "Traceback" not in result.stderr


def test_import_accepts_a_numpy_scalar_in_the_optimizer_state(cli, tmp_path):
    torch = pytest.importorskip("torch")
    state = {key: torch.tensor(value) for key, value in make_rfs_state().items()}
    optimizer = {"param_groups": [{"lr": 0.05 * 0.1 ** np.sum(np.array([61]) > 60)}]}
    torch.save({"model": state, "optimizer": optimizer}, tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    (tmp_path / "b.pth").write_bytes((tmp_path / "a.pth").read_bytes().replace(b"numpy._core", b"numpy.core"))
    for name in ("a.pth", "b.pth"):
        assert cli("import", tmp_path / name, "--trained-on=cifar_fs", "--out", tmp_path / "model").status == 0


def test_tiered_imagenet_backbone_is_converted_from_bgr_to_rgb(run_import, cli, tmp_path):
    assert run_import(make_rfs_state()).status == 0
    options = "--trained-on=tiered_imagenet", "--out", tmp_path / "tiered"
    assert cli("import", tmp_path / "w.safetensors", *options).status == 0
    images = make_pattern_images(0, 2, 84)
    expected = fsljax.load(tmp_path / "model").embed(images[..., ::-1])
    np.testing.assert_allclose(fsljax.load(tmp_path / "tiered").embed(images), expected, rtol=1e-4, atol=1e-5)


def make_hub_error(class_name):
    return getattr(hub_errors, class_name)("message", response=mock.MagicMock(headers={}))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (make_hub_error("GatedRepoError"), "gated model.*HF_TOKEN"),
        (make_hub_error("RepositoryNotFoundError"), "nor a public model"),
        (make_hub_error("RemoteEntryNotFoundError"), r"lacks model\.safetensors.*pytorch_model\.bin"),
        (make_hub_error("RevisionNotFoundError"), "has no revision"),
        (OSError(28, "No space left on device"), "No space left"),
    ],
    ids=["gated", "not found", "no safetensors", "no revision", "disk full"],
)
def test_hub_failure_names_its_cause(error, message, tmp_path, monkeypatch):
    config = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def download_file(repository_name, filename, revision):
        if filename != "config.json":
            raise error
        return tmp_path / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    with pytest.raises(fsljax.UserError, match=message):
        fsljax.load("owner/model")


def test_sharded_weights_load_from_a_directory_and_from_the_hub(tmp_path, monkeypatch):
    name = "timm/resnet18.a1_in1k"
    unsharded_model = load_hub_model(name)
    shutil.copy(hub.fetch_file(name, "config.json"), tmp_path)
    with pytest.raises(fsljax.UserError, match=r"lacks model\.safetensors"):
        fsljax.load(tmp_path)
    state = load_file(hub.fetch_file(name, repository.WEIGHTS_FILE))
    weight_map = {key: f"model-{index % 2}.safetensors" for index, key in enumerate(state)}
    for shard in set(weight_map.values()):
        save_file({key: value for key, value in state.items() if weight_map[key] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert fsljax.load(tmp_path).digest == unsharded_model.digest

    cache_directory = tmp_path / "cache"
    cache_directory.mkdir()

    def download_file(repository_name, filename, revision):
        if not (tmp_path / filename).exists():
            raise make_hub_error("RemoteEntryNotFoundError")
        return shutil.copy(tmp_path / filename, cache_directory)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    assert fsljax.load("timm/sharded").digest == unsharded_model.digest
