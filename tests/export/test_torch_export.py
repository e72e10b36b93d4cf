"""`fsljax export --out=X.safetensors`. The key layouts are tested in tests/pretrained."""

import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from hub_models import compute_reference_features, write_reference_model
from samples import make_pattern_images

import fsljax


@pytest.mark.slow
@pytest.mark.parametrize("name", ["registers", "siglip", "vit"])
def test_classifier_backbone_loads_in_transformers_as_printed(name, cli, tmp_path):
    transformers = pytest.importorskip("transformers")
    _, processor = write_reference_model(name, tmp_path / "hub")
    original = fsljax.load(tmp_path / "hub").at(precision="float32")
    # Changed weights and no text tower, as after fine-tuning.
    variables = jax.tree.map(lambda leaf: 0.9 * leaf, original.variables)
    model = fsljax.Model(original.network, variables, original.preprocessing)
    images = make_pattern_images(0, 2, 40)
    fsljax.FewShotClassifier(model, "prototype", precision="float32").fit(images, [0, 1]).save(tmp_path / "saved")

    directory = tmp_path / "exported"
    directory.mkdir()
    shutil.copy(tmp_path / "hub" / "config.json", directory)
    output = cli("export", "--model", tmp_path / "saved", "--out", directory / "model.safetensors").out
    printed_call = re.search(r"(transformers\..*)\)", output)[1]
    namespace = {"transformers": transformers, "directory": directory}
    restored, problems = eval(f"{printed_call}, output_loading_info=True)", namespace)
    assert not any(problems.values()), problems
    expected = compute_reference_features(restored, processor(list(images), return_tensors="pt")["pixel_values"])
    np.testing.assert_allclose(model.embed(images, tuned=False), expected, rtol=1e-4, atol=5e-5)


def test_only_an_unmodified_export_is_replaced(pretrained_directory, cli, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    path = tmp_path / "model.safetensors"
    for _ in range(2):
        assert "mean=[0.5, 0.5, 0.5]" in cli("export", "--model", pretrained_directory, "--out", path).out
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    assert metadata["format"] == "pt"

    state_dict = {key: value + 1 for key, value in safetensors.numpy.load_file(path).items()}
    for other_metadata in (metadata, {"format": "pt"}):
        content = safetensors.numpy.save(state_dict, other_metadata)
        path.write_bytes(content)
        cli("export", "--model", pretrained_directory, "--out", path).assert_error("destroy")
        assert path.read_bytes() == content


def test_source_model_is_kept(pretrained_directory, cli, tmp_path):
    path = shutil.copytree(pretrained_directory, tmp_path / "model") / "fsljax.safetensors"
    cli("export", "--model", path.parent, "--out", path).assert_error("destroy")
    assert path.read_bytes() == (pretrained_directory / path.name).read_bytes()
