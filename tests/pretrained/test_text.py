"""SigLIP's text tower, and the cache of its features."""

import dataclasses
import shutil

import numpy as np
import pytest
from hub_models import write_reference_model, write_tokenizer
from safetensors.numpy import load_file, save_file

import fsljax
from fsljax.pretrained.text import encode_texts
from fsljax.serialization import model_file

# The token IDs include the end token, and padding or truncation to 6.
TOKEN_IDS = {
    "A photo of Cat.": [2, 3, 4, 5, 1, 1],
    "dog": [6, 1, 1, 1, 1, 1],
    "AC/DC": [7, 1, 1, 1, 1, 1],
    "a photo of a dog of a cat": [2, 3, 4, 2, 6, 1],
    "zebra \udcff": [0, 1, 1, 1, 1, 1],
}


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "siglip"


@pytest.fixture
def reference(directory, tmp_path, monkeypatch):
    monkeypatch.setenv("FSLJAX_HOME", str(tmp_path / "home"))
    reference, _ = write_reference_model("siglip", directory)
    write_tokenizer(directory)
    return reference


def test_text_features_and_logit_scale_match_transformers(reference, directory):
    torch = pytest.importorskip("torch")
    model = fsljax.load(directory)
    expected = reference(torch.tensor(list(TOKEN_IDS.values())), torch.zeros(1, 3, 32, 32)).text_embeds.detach()
    features = encode_texts(model, list(TOKEN_IDS))
    assert features.dtype == np.float32
    np.testing.assert_allclose(features, expected, atol=1e-5)
    assert model.provenance.logit_scale == pytest.approx(reference.logit_scale.exp().item())


def test_saved_model_needs_the_tower_only_for_a_new_text(reference, directory, tmp_path):
    model_file.save_model(fsljax.load(directory), tmp_path / "saved")
    model = fsljax.load(tmp_path / "saved")
    features = encode_texts(model, ["cat", "dog"])
    shutil.rmtree(directory)
    np.testing.assert_array_equal(encode_texts(model, ["dog", "cat", "dog"]), features[[1, 0, 1]])
    with pytest.raises(fsljax.UserError, match=r"siglip, which has no config\.json"):
        encode_texts(model, ["cat", "photo"])


def test_corrupt_cache_entries_are_recomputed(reference, directory, tmp_path):
    model = fsljax.load(directory)
    expected = encode_texts(model, ["cat", "dog"])
    empty_path, changed_path = (tmp_path / "home" / "texts").iterdir()
    empty_path.write_bytes(b"")
    changed_path.write_bytes(bytes(4) + changed_path.read_bytes()[4:])
    np.testing.assert_allclose(encode_texts(model, ["dog", "cat"]), expected[::-1], atol=1e-6)


def test_replaced_weights_share_no_cache_entry_and_are_rejected_by_the_old_model(reference, directory):
    old_model = fsljax.load(directory)
    old_features = encode_texts(old_model, ["cat"])
    write_reference_model("siglip", directory, seed=1)
    assert np.abs(encode_texts(fsljax.load(directory), ["cat"]) - old_features).max() > 0.01
    with pytest.raises(fsljax.UserError, match="has changed"):
        encode_texts(old_model, ["dog"])


def test_image_tower_loads_without_text_weights(reference, directory):
    model = fsljax.load(directory)
    state = load_file(directory / "model.safetensors")
    save_file({key: value for key, value in state.items() if "vision" in key}, directory / "model.safetensors")
    image_model = fsljax.load(directory)
    assert image_model.digest == model.digest
    assert (model.reads_text, image_model.reads_text) == (True, False)


def test_invalid_input_is_rejected(reference, directory):
    model = fsljax.load(directory)
    for texts in ("cat", [], [3]):
        with pytest.raises(fsljax.UserError, match="list of strings"):
            encode_texts(model, texts)
    with pytest.raises(fsljax.UserError, match="no text tower"):
        encode_texts(dataclasses.replace(model, provenance=model.provenance.remove_text_tower()), ["cat"])
    (directory / "tokenizer.json").write_text("{")
    with pytest.raises(fsljax.UserError, match="not a valid tokenizer"):
        encode_texts(model, ["cat"])
