"""The public modules and losses, used without the trainer."""

import importlib
from pathlib import Path

import jax
import numpy as np
import pytest

import fsljax
from fsljax import losses
from fsljax.backbones import ResNet12
from fsljax.heads import CAA, CCA, CSA, SCR

KEY = jax.random.key(0)
SUPPORT, QUERIES = np.ones((2, 3, 3, 8), np.float32), np.ones((4, 3, 3, 8), np.float32)
ATTENTION = np.ones((4, 2, 3, 3), np.float32)
LOGITS = np.zeros((3, 2, 4, 5), np.float32)
LABELS, VIEW_LABELS = np.zeros(3, np.int32), np.zeros((3, 4), np.int32)


def get_output_shapes(module, *inputs):
    return jax.tree.map(np.shape, jax.eval_shape(module.init_with_output, KEY, *inputs)[0])


def test_modules_have_their_documented_shapes():
    assert get_output_shapes(SCR(4), SUPPORT) == SUPPORT.shape
    assert get_output_shapes(CCA(4), SUPPORT, QUERIES) == (ATTENTION.shape, ATTENTION.shape)
    for module in (CSA(hidden=4), CAA(hidden=4)):
        assert get_output_shapes(module, SUPPORT, QUERIES, ATTENTION, ATTENTION) == (4, 2, 3, 3, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ResNet12().init(KEY, np.zeros((1, 3, 32, 32))), r"x must be Float\[n, height, width, 3\]"),
        (lambda: ResNet12().init(KEY, np.zeros((1, 32, 32, 3), np.uint8)), "Got uint8"),
        (lambda: SCR().init(KEY, np.zeros((4, 8))), "maps must be"),
        (lambda: CCA().init(KEY, SUPPORT, QUERIES[..., :4]), r"queries must be .* queries=float32\[4, 3, 3, 4\]"),
        (lambda: CSA().init(KEY, SUPPORT, QUERIES, ATTENTION.swapaxes(0, 1), ATTENTION), "support_attention must be"),
        (lambda: losses.compute_alignment_loss(np.zeros((6, 8))), r"features must be Float\[pairs, 2, views, d\]"),
        (lambda: losses.compute_classification_loss(LOGITS, np.zeros(6, np.int32)), "labels must be"),
        (lambda: losses.compute_view_loss(LOGITS, VIEW_LABELS.T), "view_labels must be"),
        (lambda: losses.compute_bfau_loss(LOGITS, LOGITS, LOGITS, LABELS, VIEW_LABELS, {"fb": 1}), "'fb'"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(fsljax.UserError, match=message):
        call()


def test_bfau_loss_of_uniform_predictions():
    total, terms = losses.compute_bfau_loss(LOGITS + 1, LOGITS, LOGITS[..., :4], LABELS, VIEW_LABELS, {"kd": 0.5})
    assert terms == pytest.approx({"ce": np.log(5), "fa": 0, "kd": np.log(5), "ssl": np.log(4)}, abs=1e-5)
    assert total == pytest.approx(1.5 * np.log(5) + np.log(4), abs=1e-5)


def test_the_api_reference_is_current(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    generator = importlib.import_module("generate_api_reference")
    assert generator.OUTPUT_PATH.read_text("utf-8") == generator.generate_reference()
