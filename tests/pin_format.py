"""Writes the pinned files of the current stored format, for test_formats.py.

python tests/pin_format.py
"""

import dataclasses
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from samples import TINY_OVERRIDES, make_pattern_images

import fsljax
from fsljax import files
from fsljax.prediction.class_names import make_prompt
from fsljax.prediction.ensemble import Ensemble
from fsljax.prediction.unsure import l2_normalize
from fsljax.serialization import checkpoints, model_file, run_directory
from fsljax.training import run

FORMATS_DIRECTORY = Path(__file__).resolve().with_name("formats")
QUERIES = make_pattern_images(22, 2)


def write_pin(directory):
    overrides = {"data": "store", "model.width": 0.02, "epochs": 10, "checkpoints": 2, "eval.shrink": True}
    # `resolve_data` would record an absolute path.
    with mock.patch.object(run, "resolve_data", str):
        fsljax.train(fsljax.load_config("quickstart", TINY_OVERRIDES | overrides), directory / "run")
    model = fsljax.load("run")
    images = np.concatenate([make_pattern_images(label, 3, noise=100) for label in (21, 22, 23)])
    support = images[1:]  # unequal classes
    classifier = fsljax.FewShotClassifier(model).fit(support, np.repeat(["a", "b", "c"], [2, 3, 3]))
    classifier.save("classifier")

    # The text features are stored, so opening this classifier needs no text tower.
    provenance = dataclasses.replace(model.provenance, text_source="tower", logit_scale=30.0)
    prompts = [make_prompt(label) for label in "abcd"]
    pooled = l2_normalize(model.embed(np.concatenate([images[::3], make_pattern_images(24, 1)]), tuned=False))
    text_features = dict(zip(prompts, np.stack([30 * pooled, 0 * pooled], axis=1), strict=True))
    members = dataclasses.replace(model, provenance=provenance), model
    ensemble = fsljax.FewShotClassifier(Ensemble(members, {}, text_features), class_names=list("abcd"))
    ensemble.fit(support, np.repeat(["a", "b", "c"], [2, 3, 3])).save("ensemble")

    # Only the first checkpoint is kept, so that the run can be resumed.
    for path in Path("run", checkpoints.DIRECTORY_NAME).iterdir():
        if path.name != "10":
            shutil.rmtree(path)
    # Orbax writes an absolute path into this marker file, and checks only that the file exists.
    Path("run", checkpoints.DIRECTORY_NAME, "10", "commit_success.txt").write_text("")
    shutil.rmtree("run/tensorboard")
    for name in (run_directory.CURVES, ".lock"):
        Path("run", name).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        unfinished_run = shutil.copytree(
            "run", Path(temporary_directory, "run"), ignore=shutil.ignore_patterns(model_file.FILE_NAME)
        )
        checkpoint_features = fsljax.load(unfinished_run).embed(QUERIES)
    expected = {
        "features": model.embed(QUERIES).tolist(),
        "probabilities": classifier.predict_proba(QUERIES).tolist(),
        "ensemble_probabilities": ensemble.predict_proba(QUERIES).tolist(),
        "checkpoint_features": checkpoint_features.tolist(),
    }
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    pin_directory = FORMATS_DIRECTORY / str(files.FORMATS["model"])
    pin_directory.mkdir()  # fails if it exists: pinned files are never regenerated
    shutil.copytree(FORMATS_DIRECTORY / "3" / "store", pin_directory / "store")
    os.chdir(pin_directory)
    write_pin(pin_directory)
