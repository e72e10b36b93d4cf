"""`fsljax export --out=X.onnx` in ONNX Runtime, against `predict` and `embed`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from PIL import Image
from samples import SPECIAL_CLASS_NAMES, make_pattern_images

from fsljax.backbones import Conv4, ConvNeXt, ResNet, ResNet12, ViT
from fsljax.classifiers import CLASSIFIERS
from fsljax.export import base, onnx_model
from fsljax.export.jaxpr_to_onnx.graph import OPSET_VERSION
from fsljax.export.jaxpr_to_onnx.interpreter import convert_function
from fsljax.export.jaxpr_to_onnx.rules import RULES
from fsljax.heads import HEADS
from fsljax.inference.feature_transform import FeatureTransform
from fsljax.model import Model
from fsljax.network import Network
from fsljax.prediction.image_functions import ImageFunction
from fsljax.transforms.preprocess import Preprocessing

PREPROCESSING = Preprocessing(16, 18, (0.5, 0.4, 0.3), (0.2, 0.25, 0.3))
IMAGES = np.concatenate([make_pattern_images(label, 1, PREPROCESSING.resize) for label in range(3)])
VIT = ViT(width=8, depth=2, heads=2, hidden=8, patch=4, grid=3)
BACKBONES = {
    "conv4": Conv4(widths=(4, 4), pools=2, joined=True),
    "convnext": ConvNeXt(widths=(4, 8), depths=(1, 1)),
    "resnet": ResNet(widths=(8, 16), depths=(1, 1), bottleneck=True, imagenet_stem=True),
    "siglip": VIT.clone(attention_pool=True, activation="gelu_pytorch_tanh"),
    "swiglu_registers": VIT.clone(gated=True, registers=2, antialias=True, activation="silu"),
}
INDUCTIVE_CLASSIFIERS = [name for name, classifier in CLASSIFIERS.items() if not classifier.transductive]
LEARNT_HEADS = [name for name, head in HEADS.items() if head.implements("predict")]


def make_random_arrays(shapes, low):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: rng.uniform(low, 1, leaf.shape).astype(np.float32), shapes)


def make_random_model(backbone, head=None, **fields):
    network = Network(backbone, head)
    shapes = jax.eval_shape(network.init, jax.random.key(0), np.zeros((10, 16, 16, 3), np.float32))
    variables = make_random_arrays(shapes, low=-1)
    if "batch_stats" in variables:
        variables["batch_stats"] = jax.tree.map(np.exp, variables["batch_stats"])
    return Model(network, variables, PREPROCESSING, **fields)


def open_session(model):
    return onnx_model.onnxruntime.InferenceSession(model)


def compute_onnx_outputs(source, images=IMAGES):
    return open_session(onnx_model.serialize_onnx(source).content).run(None, {"images": images})[0]


@pytest.fixture
def pixel_function(monkeypatch):
    """Replaces every model's function with one that converts quickly."""
    function = ImageFunction(lambda images: jnp.tanh(images[:, 0, 0] / 255), PREPROCESSING)
    monkeypatch.setattr(base, "make_embedding_function", lambda _: function)


@pytest.mark.slow
def test_classifier_matches_predict_and_documented_usage_runs(predict_arguments, pretrained_directory, cli):
    arguments = ["--model", pretrained_directory, "--precision=float32", "--support=examples", "--save=animals.fsl"]
    predictions = cli("predict", *arguments, "photos", "--json").json["predictions"]
    assert "bicubic" in cli("export", "--model=animals.fsl", "--out=animals.onnx").out
    onnx.checker.check_model("animals.onnx", full_check=True)

    session = open_session("animals.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    classes = json.loads(metadata["classes"])
    assert classes == sorted(SPECIAL_CLASS_NAMES)
    assert json.loads(metadata["preprocessing"]) == {
        "size": 24, "resize": 24, "mean": [0.5] * 3, "std": [0.25] * 3, "resample": "bicubic"
    }  # fmt: skip
    images = np.stack([Image.open(row["path"]).resize((24, 24), Image.Resampling.BICUBIC) for row in predictions])
    expected = [[row["scores"][name] for name in classes] for row in predictions]
    for batch_size in (1, len(images)):
        (probabilities,) = session.run(["probabilities"], {"images": images[:batch_size]})
        np.testing.assert_allclose(probabilities, expected[:batch_size], atol=1e-3)

    manual = (Path(__file__).parents[2] / "docs" / "export.md").read_text("utf-8")
    usage = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[0]
    Path("photo.jpg").write_bytes(Path(predictions[-1]["path"]).read_bytes())
    script = f"import sys; sys.modules.update(fsljax=None, jax=None, onnx=None)\n{usage}"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == predictions[-1]["label"]


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKBONES)
def test_features_match_embed(name):
    model = make_random_model(BACKBONES[name])
    np.testing.assert_allclose(compute_onnx_outputs(model), model.embed(IMAGES), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_tuned_resnet12_matches_embed():
    transform = FeatureTransform(16, flip=True, turned_weight=0.5, previous_weight=0.7, root=True, centre=True)
    means = list(np.random.default_rng(0).normal(0, 0.2, (2, 4, 4)).astype(np.float32))
    model = make_random_model(ResNet12(widths=(4, 4)), feature_transform=transform, means=means)
    np.testing.assert_allclose(compute_onnx_outputs(model), model.embed(IMAGES), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*INDUCTIVE_CLASSIFIERS, *LEARNT_HEADS])
def test_inductive_classifier_matches_jax(name):
    """Converts the classifier alone, with a random state: fitting and the backbones have their own tests."""
    if name in LEARNT_HEADS:
        model = make_random_model(Conv4(widths=(4, 4), pools=2), HEADS[name]())
        resolved = model.resolve_classifier(model.default_classifier)
        classifier = resolved.classifier
        features = jax.eval_shape(model.get_encoder(resolved.features).function, IMAGES)
    else:
        classifier, features = CLASSIFIERS[name], jax.ShapeDtypeStruct((3, 8), np.float32)
    state = make_random_arrays(jax.eval_shape(classifier.adapt, features, np.eye(3, dtype=np.float32)), low=0.1)
    queries = make_random_arrays(features, low=-1)
    graph = convert_function(lambda x: classifier.predict(state, x), features)
    converted = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET_VERSION)])
    (logits,) = open_session(converted.SerializeToString()).run(None, {"argument": queries})
    np.testing.assert_allclose(logits, classifier.predict(state, queries), rtol=1e-4, atol=1e-5)


def test_only_an_unmodified_export_is_replaced(pixel_function, pretrained_directory, cli, tmp_path):
    path = tmp_path / "embedder.Onnx"
    for _ in range(2):
        assert cli("export", "--model", pretrained_directory, "--out", path).status == 0
    (features,) = open_session(path).run(["features"], {"images": IMAGES})
    np.testing.assert_allclose(features, np.tanh(IMAGES[:, 0, 0] / 255), atol=1e-6)

    model = onnx.load(path, "protobuf")
    model.graph.node[0].name = "edited"
    path.write_bytes(model.SerializeToString())
    cli("export", "--model", pretrained_directory, "--out", path).assert_error("overwritten")
    assert path.read_bytes() == model.SerializeToString()


@pytest.mark.parametrize(
    ("operator", "message"), [("Sigmoid", "differ by"), ("Not", "ONNX Runtime rejects"), (None, "primitive 'tanh'")]
)
def test_failed_conversion_writes_nothing(
    operator, message, pixel_function, pretrained_directory, cli, tmp_path, monkeypatch
):
    if operator:
        monkeypatch.setitem(RULES, "tanh", lambda builder, _, x: builder.add_node(operator, x))
    else:
        monkeypatch.delitem(RULES, "tanh")
    cli("export", "--model", pretrained_directory, "--out", tmp_path / "x.onnx").assert_error(message, ".jax")
    assert not list(tmp_path.iterdir())
