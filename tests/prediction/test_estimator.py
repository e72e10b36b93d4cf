"""`FewShotClassifier` when support images are added, and when the model has been fine-tuned."""

import dataclasses

import numpy as np
import pytest
from samples import make_pattern_images
from sklearn.base import clone

import fsljax

X = np.concatenate([make_pattern_images(label, 3, noise=200) for label in range(3)])
Y = np.repeat(["c", "a", "d"], 3)


def test_partial_fit_accepts_declared_classes(tiny_model_directory):
    estimator = fsljax.FewShotClassifier(tiny_model_directory).partial_fit(X[:3], Y[:3], classes=list("dcba"))
    assert estimator.classes_.tolist() == list("abcd")
    probabilities = estimator.partial_fit(X[3:6], Y[3:6]).partial_fit(X[6:], Y[6:], list("abcd")).predict_proba(X)
    expected = fsljax.FewShotClassifier(tiny_model_directory).fit(X, Y)
    np.testing.assert_allclose(probabilities, np.insert(expected.predict_proba(X), 1, 0, axis=1), atol=1e-5)
    assert (estimator.predict(X) == expected.predict(X)).all()
    with pytest.raises(ValueError, match="not in classes"):
        estimator.partial_fit(X[:1], ["e"])
    with pytest.raises(ValueError, match="differs"):
        estimator.partial_fit(X[:1], ["a"], classes=list("ab"))


@pytest.fixture
def finetuned(tiny_model_directory, tmp_path):
    """An estimator that is loaded from a file that marks it as fine-tuned."""
    estimator = fsljax.FewShotClassifier(tiny_model_directory).fit(X[:6], Y[:6])
    estimator.predictor_ = dataclasses.replace(estimator.predictor_, finetuned=True)
    estimator.save(tmp_path / "saved")
    return fsljax.FewShotClassifier.load(tmp_path / "saved")


def test_partial_fit_clears_the_estimate_of_a_finetuned_model(finetuned):
    assert finetuned.leave_one_out_ == finetuned.estimate_["accuracy"] / 100
    finetuned.partial_fit(X[6:], Y[6:])
    assert finetuned.leave_one_out_ is None
    assert finetuned.classes_.tolist() == list("acd")


def test_finetuned_model_rejects_fit(finetuned):
    for estimator in (finetuned, clone(finetuned), clone(finetuned).set_params(finetune=False, size=24)):
        with pytest.raises(ValueError, match="base model"):
            estimator.fit(X, Y)
