"""Support sets and check sets are read by the readers of `--data`."""

import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import SPECIAL_CLASS_NAMES, make_distinct_images, make_pattern_images, write_class_images

from fsljax import UserError, open_data
from fsljax.datasets.listing import ReadOptions
from fsljax.outputs.csv_file import write_csv
from fsljax.outputs.job_inputs import read_check_set, read_support
from fsljax.outputs.sorting import copy_into_directories
from fsljax.prediction.results import Prediction

IMAGES = {name: make_pattern_images(label, 2) for label, name in enumerate(("elm", "fir", "oak"))}
EXPECTED = sorted((name, image.tobytes()) for name, images in IMAGES.items() for image in images)


@pytest.fixture(autouse=True)
def _change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_directories(pattern="data/{name}"):
    for name, images in IMAGES.items():
        for index, image in enumerate(images):
            write_class_images(Path(pattern.format(name=name, site="AB"[index])), [image], f"{name}{index}.png")
    return "data"


def write_wrapped_directories():
    write_class_images(Path("data/export"), make_pattern_images(9, 1), "preview.png")
    return write_directories("data/export/{name}")


def write_list():
    write_directories("data/images")
    rows = [f"{name}{index}.png;{name}" for name in IMAGES for index in range(2)]
    Path("data/labels.csv").write_text("\n".join(["Bild;Art", *rows]))
    return "data/labels.csv"


def write_list_archive():
    write_list()
    return shutil.make_archive("archive", "gztar", "data")


def write_npz():
    np.savez("data.npz", images=np.concatenate(list(IMAGES.values())), labels=np.repeat(list(IMAGES), 2))
    return "data.npz"


def decode_labelled_images(paths, labels):
    return sorted((label, np.asarray(Image.open(path)).tobytes()) for path, label in zip(paths, labels, strict=True))


COLUMN_OPTIONS = {"file_column": "Bild", "label_column": "Art"}
LAYOUTS = {
    "wrapped directories": (write_wrapped_directories, {}),
    "innermost directories": (lambda: write_directories("data/{site}/{name}"), {"class_depth": -1}),
    "list": (write_list, COLUMN_OPTIONS),
    "directory with a list": (lambda: os.path.dirname(write_list()), COLUMN_OPTIONS),
    "zip": (lambda: shutil.make_archive("archive", "zip", ".", write_directories()), {}),
    "tar of a list": (write_list_archive, COLUMN_OPTIONS),
    "npz": (write_npz, {}),
    "store": (lambda: str(open_data(write_directories()).directory), {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_layouts_give_the_same_labelled_images(layout):
    write_layout, option_values = LAYOUTS[layout]
    data = write_layout()
    options = ReadOptions(**option_values)
    assert decode_labelled_images(*read_support(data, options=options)) == EXPECTED
    true_labels = read_check_set(data, None, options)
    assert decode_labelled_images(true_labels, true_labels.values()) == EXPECTED


def test_changed_archive_is_extracted_again():
    old_paths, _ = read_support(shutil.make_archive("archive", "zip", write_directories()))
    shutil.rmtree("data/fir")
    assert set(read_support(shutil.make_archive("archive", "zip", "data"))[1]) == {"elm", "oak"}
    assert not os.path.exists(old_paths[0])


@pytest.mark.parametrize("extra_directory", ["A/elm", "A", "C/elm"])
def test_site_directories_are_not_read_as_classes(extra_directory):
    write_class_images(Path(write_directories("data/{site}/{name}"), extra_directory), make_pattern_images(9, 1))
    with pytest.raises(UserError, match="--class-depth=-1"):
        read_support("data")


def test_near_identical_class_names_are_rejected_only_in_support_set():
    write_class_images(Path(write_directories(), "oak."), make_pattern_images(9, 1))
    with pytest.raises(UserError, match=r"'oak' and 'oak\.'"):
        read_support("data")
    assert len(read_check_set("data", None, ReadOptions())) == 7


def test_split_selection():
    write_directories("data/train/{name}")
    write_class_images(Path("data/test/Elm"), make_pattern_images(8, 1))
    write_class_images(Path("data/test/oak"), make_pattern_images(9, 1))
    assert decode_labelled_images(*read_support("data")) == EXPECTED
    assert len(read_support("data", split="all")[0]) == len(read_check_set("data", None, ReadOptions())) == 8
    assert read_check_set("data", None, ReadOptions(), "test") == {
        "data/test/Elm/0.png": "elm",
        "data/test/oak/0.png": "oak",
    }
    with pytest.raises(UserError, match="no val images"):
        read_support("data", split="val")


def test_check_set_may_have_one_class_and_form_falls_back_to_directories():
    write_class_images(Path("check/elm"), make_pattern_images(9, 1))
    assert read_check_set("check", None, ReadOptions()) == {"check/elm/0.png": "elm"}
    for form in ("list", "splits"):
        assert decode_labelled_images(*read_support(write_directories(), options=ReadOptions(form=form))) == EXPECTED


@pytest.mark.parametrize("copy_to", ["data", "./data/", "link", "data/elm", "data/missing/.."])
def test_copy_to_inside_labelled_directory_is_rejected(copy_to):
    Path("link").symlink_to(write_directories())
    with pytest.raises(UserError, match="must not be mixed"):
        read_support("data", copy_to=copy_to)
    with pytest.raises(UserError, match="must not be mixed"):
        read_check_set("data", copy_to, ReadOptions())


def test_unreviewed_predictions_are_not_ground_truth():
    write_class_images(Path("queries"), make_pattern_images(9, 3))
    destinations = {"queries/0.png": "elm", "queries/1.png": "oak", "queries/2.png": "oak"}
    copy_into_directories(write_directories(), destinations, IMAGES)
    assert decode_labelled_images(*read_support("data")) == EXPECTED
    copy_into_directories("sorted", destinations, IMAGES)
    os.rename("sorted", "renamed")
    for data in ("renamed", shutil.make_archive("archive", "zip", "renamed")):
        with pytest.raises(UserError, match="3 of the 3 images"):
            read_support(data)
    os.rename("renamed/oak/1.png", "renamed/elm/1.png")
    assert read_support("renamed")[1] == ["elm", "elm", "oak"]


def test_prediction_csv_round_trips_from_another_directory():
    labels = ["-1", "+1", "'-1", "=a,b", "@home", "'tis"]
    paths = ["-a.png", "+b.png", "'=c.png", "d\x1b[2J.png", os.fsdecode(b"\xff.png"), "f.png"]
    for index, path in enumerate(paths):
        write_class_images(Path(), make_pattern_images(index, 1), path)
    text = io.StringIO()
    write_csv(text, labels, [Prediction(path, labels, row, "") for path, row in zip(paths, np.eye(6), strict=True)])
    assert "\x1b" not in text.getvalue()
    Path("out").mkdir()
    Path("out/labels.csv").write_text(text.getvalue())
    true_labels = read_check_set("out/labels.csv", None, ReadOptions())
    assert true_labels == dict(zip(map(os.path.abspath, paths), labels, strict=True))


def test_commands_accept_archive_and_reader_options(predict_arguments, cli):
    expected = cli(*predict_arguments, "--json").json["predictions"]
    Path("examples/tea/broken.jpg").write_text("not an image")
    Path("sites").mkdir()
    shutil.move("examples", "sites/north")
    write_class_images(Path("sites/south/tea"), make_distinct_images(52, 3)[2:])
    arguments = [f"--support={shutil.make_archive('sites', 'zip', 'sites')}", "--class-depth=-1"]
    assert cli(*predict_arguments, *arguments).assert_error("broken.jpg")
    assert cli(*predict_arguments, *arguments, "--skip-unreadable", "--json").json["predictions"] == expected
    Path("labels.csv").write_text(cli(*predict_arguments, *arguments, "--skip-unreadable", "--csv").out)
    scores = cli("score", *predict_arguments[1:3], *arguments, "--skip-unreadable", "labels.csv", "--json").json
    assert (scores["count"], scores["accuracy"], list(scores["classes"])) == (6, 100, SPECIAL_CLASS_NAMES)
