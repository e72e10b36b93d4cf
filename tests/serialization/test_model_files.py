"""The contract of stored models: any head on any backbone gives the same logits after saving and loading."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from samples import make_pattern_images
from variants import EPISODIC_HEADS

import fsljax
from fsljax.backbones import Backbone, Conv4, ConvNeXt, ResNet, ResNet12, ViT
from fsljax.heads import HEADS
from fsljax.inference.feature_transform import FeatureTransform
from fsljax.model import Provenance
from fsljax.network import Network
from fsljax.serialization import descriptions, model_file
from fsljax.training import finetuner
from fsljax.transforms.preprocess import Preprocessing

IMAGE_SIZE = 16
SUPPORT, QUERIES = [make_pattern_images(label, 2) for label in range(3)], make_pattern_images(1, 4)[2:]
# Every backbone has a frozen block, and fields that differ from their defaults.
BACKBONES = {
    "conv4": Conv4(widths=(3, 4), pools=2, joined=True, frozen=1),
    "convnext": ConvNeXt(widths=(4,), depths=(1,), epsilon=1e-3, key_layout="transformers", frozen=1),
    "resnet": ResNet(widths=(4, 4), depths=(1, 1), imagenet_stem=True, frozen=1),
    "resnet12": ResNet12(widths=(3, 3, 4), frozen=1),
    "vit": ViT(width=4, depth=2, heads=1, hidden=4, patch=8, grid=2, activation="relu", frozen=1),
}
# MAML's first step does not reach the backbone, since all classes start from the same vector.
HEAD_ATTRIBUTES = {"maml": {"inner_steps": 2, "inner_rate": 0.3}, "relation": {"channels": 4}}
HEAD_INSTANCES = {
    "backbone": None,
    "cosine": HEADS["cosine"](class_count=3, view_count=2, proxies_per_class=2, scale=3.0),
    "linear": HEADS["linear"](class_count=3),
    "projector": HEADS["projector"](embedding_size=4),
    **{
        name: HEADS["renet"](class_count=3, hidden=4, cross=cross, attention_temperature=2.0)
        for name, cross in (("renet", "none"), ("csa", "csa"), ("caa", "caa"))
    },
    **{name: HEADS[name](trained_way=4, **HEAD_ATTRIBUTES.get(name, {})) for name in EPISODIC_HEADS},
}


def build_model(head, backbone):
    """A model with random variables."""
    network, generator = Network(BACKBONES[backbone], HEAD_INSTANCES[head]), np.random.default_rng(0)
    shapes = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, IMAGE_SIZE, IMAGE_SIZE, 3), np.float32))

    def sample_variable(path, leaf):
        mean = 1 if path[-1].key in ("scale", "variance") else 0.1
        return np.asarray(generator.uniform(mean - 0.5, mean + 0.5, leaf.shape), np.float32)

    preprocessing = Preprocessing(IMAGE_SIZE, IMAGE_SIZE, (0.5,) * 3, (0.25,) * 3)
    return fsljax.Model(
        network, jax.tree.map_with_path(sample_variable, shapes), preprocessing, Provenance(dtype="float32")
    )


def test_contract_covers_every_stored_kind():
    assert {type(head) for head in HEAD_INSTANCES.values() if head} == set(HEADS.values())
    assert set(map(type, BACKBONES.values())) == set(descriptions.BACKBONE_KINDS.values())
    assert all(isinstance(backbone, Backbone) and backbone.frozen for backbone in BACKBONES.values())


@pytest.mark.parametrize(
    ("head", "backbone"),
    [
        pytest.param(head, backbone, marks=() if backbone == "conv4" and head in EPISODIC_HEADS else pytest.mark.slow)
        for head, backbone in itertools.product(HEAD_INSTANCES, BACKBONES)
        if backbone != "convnext" or head in ("backbone", "maml")  # it compiles slowly
    ],
)
def test_saving_and_loading_keeps_the_logits(head, backbone, tmp_path):
    model = build_model(head, backbone)
    expected_logits = model.episode_logits(SUPPORT, QUERIES)
    assert np.ptp(expected_logits, axis=1).min() > 0
    model_file.save_model(model, tmp_path)
    loaded = fsljax.load(tmp_path)
    np.testing.assert_array_equal(loaded.episode_logits(SUPPORT, QUERIES), expected_logits)
    assert loaded.network == model.network
    assert jax.tree.map(np.shape, loaded.variables) == jax.tree.map(np.shape, model.variables)


@pytest.mark.slow
@pytest.mark.parametrize("head", [*EPISODIC_HEADS, "caa"])
def test_saved_classifier_keeps_its_labels(head, tmp_path):
    model = build_model(head, "conv4")
    fitted = fsljax.FewShotClassifier(model, model.default_classifier).fit(np.concatenate(SUPPORT), list("aabbcc"))
    fitted.save(tmp_path / "classifier")
    loaded = fsljax.FewShotClassifier.load(tmp_path / "classifier")
    np.testing.assert_array_equal(loaded.predict_proba(QUERIES), fitted.predict_proba(QUERIES))
    np.testing.assert_array_equal(loaded.predict(QUERIES), fitted.predict(QUERIES))


@pytest.mark.parametrize(
    "section",
    [(), ("network",), ("network", "encoder"), ("network", "head"), ("preprocessing",), ("origin",), ("readout",)],
    ids="/".join,
)
def test_unknown_key_in_a_description_is_rejected(section, tmp_path):
    model_file.save_model(
        dataclasses.replace(build_model("anil", "conv4"), feature_transform=FeatureTransform(IMAGE_SIZE)), tmp_path
    )
    path = tmp_path / model_file.FILE_NAME
    with safetensors.safe_open(path, "np") as file:
        record = json.loads(file.metadata()["fsljax"])
    values = record["model"]
    for key in section:
        values = values[key]
    values["renamed_field"] = 1
    path.write_bytes(safetensors.numpy.save(safetensors.numpy.load_file(path), {"fsljax": json.dumps(record)}))
    with pytest.raises(fsljax.UserError, match="Unknown key 'renamed_field'"):
        fsljax.load(tmp_path)


def test_unknown_kind_is_rejected():
    with pytest.raises(fsljax.UserError, match="'swin'"):
        descriptions.restore_network({"head": None, "encoder": {"kind": "swin"}})


@pytest.mark.parametrize("head", ["maml", "anil", "feat"])
def test_head_with_size_dependent_weights_rejects_another_size(head):
    resized = build_model(head, "conv4").at(size=32)
    with pytest.raises(fsljax.UserError, match=f"{head} cannot run at size=32"):
        resized.episode_logits(SUPPORT, QUERIES)
    assert resized.episode_logits(SUPPORT, QUERIES, classifier="prototype").shape == (2, 3)


def test_other_heads_accept_another_size():
    assert build_model("matching", "conv4").at(size=32).episode_logits(SUPPORT, QUERIES).shape == (2, 3)


def test_size_below_the_patch_size_is_rejected():
    model = fsljax.Model(Network(ViT(patch=32)), {}, Preprocessing(64, 64, (0.5,) * 3, (0.5,) * 3))
    with pytest.raises(fsljax.UserError, match="from 32"):
        model.at(size=24)


def test_maml_adapts_float32_weights():
    model = build_model("maml", "vit")
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(model.at(precision="bfloat16").device_variables)} == {"float32"}
    with pytest.raises(fsljax.UserError, match="precision=int8"):
        model.at(precision="int8").resolve_classifier("maml")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "backbone"), [("caa", "vit"), ("relation", "vit"), ("maml", "conv4"), ("renet", "resnet")]
)
def test_fine_tuning_changes_only_the_backbone(head, backbone):
    model, labels = build_model(head, backbone), np.arange(3).repeat(2)
    trained = finetuner.Finetuner(model, np.concatenate(SUPPORT), labels).train(np.ones(6, bool), lambda: None)
    tuned = finetuner.interpolate_backbone(model, trained, 1.0)
    is_equal = jax.tree.map(np.array_equal, tuned.variables, model.variables)
    changed = {name for collection in is_equal.values() for name, tree in collection.items() if not jax.tree.all(tree)}
    assert changed == {"encoder"} and np.isfinite(tuned.episode_logits(SUPPORT, QUERIES)).all()
