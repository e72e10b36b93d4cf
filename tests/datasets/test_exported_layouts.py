"""Layouts from other software are read correctly, or rejected with the option that resolves the ambiguity."""

import itertools
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import make_pattern_images, write_class_directories, write_class_images

from fsljax import UserError, open_data
from fsljax.datasets import benchmarks, names, sources
from fsljax.datasets.listing import DataOptions

IMAGES_PER_CLASS = {"train": 6, "val": 2, "test": 3}
CLASS_NAMES = ("elm", "oak")


def make_class_images(split, name):
    """Return the images of a class. Every split has different images of the same two classes."""
    return make_pattern_images(10 * benchmarks.SPLITS.index(split) + CLASS_NAMES.index(name), IMAGES_PER_CLASS[split])


def make_split_images(split):
    return np.concatenate([make_class_images(split, name) for name in CLASS_NAMES])


def assert_expected_splits(store, splits=benchmarks.SPLITS):
    assert store.split_names == list(splits)
    assert store.record["held_out"] == "pictures"
    for split in splits:
        assert store.split(split).classes == CLASS_NAMES
        np.testing.assert_array_equal(store.split(split).pictures(), make_split_images(split))


def write_images(root, directory_pattern, splits=benchmarks.SPLITS, file_pattern="{split}_{label}_{{}}.png"):
    """Write the images, and return the split, label and file name of every one."""
    rows = []
    for split in splits:
        for label in CLASS_NAMES:
            pattern = file_pattern.format(split=split, label=label)
            write_class_images(
                root / directory_pattern.format(split=split, label=label), make_class_images(split, label), pattern
            )
            rows += [(split, label, pattern.format(index)) for index in range(IMAGES_PER_CLASS[split])]
    return rows


def get_notes(store):
    return " ".join(store.record["notes"])


@pytest.mark.parametrize(
    "directory_names",
    [
        "train val test",
        "Training Validation Testing",
        "train_set dev_set test_set",
        "TrainData ValidData TestData",
        "seg_train/seg_train seg_val/seg_val seg_test/seg_test",
        "1-train 2-eval 3-test",
        "train2017/images val2017/images test2017/images",
    ],
)
def test_split_directories_with_shared_classes(tmp_path, directory_names):
    for split, directory in zip(benchmarks.SPLITS, directory_names.split(), strict=True):
        write_images(tmp_path, directory + "/{label}", [split])
    write_class_images(tmp_path / "to_predict", make_pattern_images(99, 2))
    store = open_data(tmp_path)
    assert_expected_splits(store)
    assert "to_predict" in get_notes(store)


def test_splits_inside_class_directories_and_class_name_variants(tmp_path):
    write_images(tmp_path / "a", "{label}/{split}")
    assert_expected_splits(open_data(tmp_path / "a"))
    write_images(tmp_path / "b", "{split}/{label}")
    (tmp_path / "b/test/oak").rename(tmp_path / "b/test/02_Oak")
    assert_expected_splits(open_data(tmp_path / "b"))


def test_class_names_may_contain_split_names(tmp_path):
    for label, (split, name) in enumerate(itertools.product(benchmarks.SPLITS, "12")):
        write_class_images(tmp_path / split / f"{split}_{name}", make_pattern_images(label, 3))
    store = open_data(tmp_path)
    for split in benchmarks.SPLITS:
        assert store.split(split).classes == (f"{split}_1", f"{split}_2")


def test_missing_split_is_held_out_from_training_images(tmp_path):
    write_images(tmp_path, "{split}/{label}", ["train", "test"])
    store = open_data(tmp_path)
    assert_expected_splits(store, ["train", "test"])
    completed_store = store.with_all_splits()
    assert [completed_store.split(name).counts.tolist() for name in benchmarks.SPLITS] == [[4, 4], [2, 2], [3, 3]]
    np.testing.assert_array_equal(completed_store.split("val").pictures([0, 1]), make_class_images("train", "elm")[4:])


@pytest.mark.parametrize(
    "directory_names", ["train test", "Training valid Testing extra", "x_train x_test", "train/images test/images"]
)
def test_split_directories_are_not_read_as_classes(tmp_path, directory_names):
    for label, directory in enumerate(directory_names.split()):
        write_class_images(tmp_path / directory, make_pattern_images(label, 3))
    (tmp_path / "answers.json").write_text("{}")
    with pytest.raises(UserError, match=r"look like splits.*--form=classes.*answers\.json"):
        open_data(tmp_path)
    assert len(open_data(tmp_path, DataOptions(form="classes")).split("all").classes) == len(directory_names.split())


def test_class_names_that_resemble_split_names(tmp_path):
    for label, name in enumerate(("bullet_train", "bus", "car", "test tube", "train", "tram", "van")):
        write_class_images(tmp_path / name, make_pattern_images(label, 2))
    assert len(open_data(tmp_path).split("all").classes) == 7


def test_single_train_directory_requires_form_option(tmp_path):
    write_class_directories(tmp_path / "train", 2, 2)
    write_class_images(tmp_path / "bus", make_pattern_images(5, 2))
    with pytest.raises(UserError, match=r"--form=splits.*--form=classes"):
        open_data(tmp_path)
    assert open_data(tmp_path, DataOptions(form="splits")).split("all").classes == ("class0", "class1")
    assert open_data(tmp_path, DataOptions(form="classes")).split("all").classes == ("bus", "train")


def test_single_class_training_split_is_rejected(tmp_path):
    for label, directory in enumerate(("train/good", "test/good", "test/bent", "ground_truth/bent")):
        write_class_images(tmp_path / directory, make_pattern_images(label, 2))
    with pytest.raises(UserError, match=f"pass {tmp_path / 'test'} as"):
        open_data(tmp_path)


def test_class_depth_of_nested_directories(tmp_path):
    def read_classes(layout, **options):
        for label, (outer, inner) in enumerate(itertools.product(CLASS_NAMES, layout.split())):
            write_class_images(tmp_path / layout / outer / inner.format(outer), make_pattern_images(label, 2))
        store = open_data(tmp_path / layout, DataOptions(**options))
        if not options:
            assert "--class-depth" in get_notes(store)
        return store.split("all").classes

    assert read_classes("sign1 sign2") == ("elm/sign1", "elm/sign2", "oak/sign1", "oak/sign2")
    assert read_classes("red_{} white_{}")[0] == "elm/red_elm"
    assert read_classes("2024-05-01 day2") == read_classes("sign1 sign2", class_depth=1) == CLASS_NAMES
    with pytest.raises(UserError, match="--class-depth=1"):
        read_classes("bark leaf")
    assert len(read_classes("bark leaf", class_depth=2)) == 4


@pytest.mark.parametrize("one_hot", [False, True])
def test_one_list_per_split_directory(tmp_path, one_hot):
    for split, label, file in write_images(tmp_path, "{split}", file_pattern="{label}{{}}.png"):
        path = tmp_path / split / "_classes.csv"
        if not path.exists():
            path.write_text("filename, elm, oak\n" if one_hot else "file_name,tree\n")
        with path.open("a") as csv_file:
            csv_file.write(
                f"{file}, {int(label == 'elm')}, {int(label == 'oak')}\n" if one_hot else f"{file},{label}\n"
            )
    assert_expected_splits(open_data(tmp_path))
    assert_expected_splits(open_data(tmp_path / "val" / "_classes.csv"))


@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        ("filename,label,Set", "{file},{label},{split}", {}),
        ("Usage,class_name,image_name", "{split}ing,{label},{file}", {}),
        ("image_id,species,phase", "{stem},{label},{split}", {}),
        ("id,image,choice,part", "7,/srv/upload/3/{file},{label},{split}", {}),
        ("image,label,fold", "https://example.org/a/{file},{label},{split}", {}),
        ("Bild,Art,Ort,Teil", "{file},{label},Wald,{split}", {"file_column": "bild", "label_column": "Art"}),
    ],
)
def test_single_list_columns_are_detected(tmp_path, header, row, options):
    rows = [
        row.format(split=split, label=label, file=file, stem=file[:-4]).replace("valing", "validation")
        for split, label, file in write_images(tmp_path, "files")
    ]
    (tmp_path / "export.csv").write_text("\n".join([header, *rows]))
    for data in (tmp_path, tmp_path / "export.csv"):
        assert_expected_splits(open_data(data, DataOptions(**options)))
    assert open_data(tmp_path, DataOptions(**options, split_column="none")).record["divided"]


def test_boolean_split_column(tmp_path):
    rows = [f"{file},{label},{split == 'val'}" for split, label, file in write_images(tmp_path, ".", ["train", "val"])]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,is_valid", *rows]))
    assert_expected_splits(open_data(tmp_path), ["train", "val"])


@pytest.mark.parametrize("name", ["train.csv", "train_labels.csv", "labels.csv"])
def test_competition_layout_with_unlabelled_test_images(tmp_path, name):
    write_class_images(tmp_path / "train_images", make_split_images("train"))
    write_class_images(tmp_path / "test_images", make_pattern_images(50, 12))  # same file names as the training images
    (tmp_path / name).write_text("id,breed\n" + "".join(f"{index},{CLASS_NAMES[index // 6]}\n" for index in range(12)))
    (tmp_path / "sample_submission.csv").write_text("id,breed\n0,elm\n1,elm\n")
    (tmp_path / "test.csv").write_text("id\n0\n1\n")
    store = open_data(tmp_path)
    np.testing.assert_array_equal(store.split("all").pictures(), make_split_images("train"))
    assert "sample_submission.csv, test.csv" in get_notes(store)
    (tmp_path / "train_images" / "3.png").unlink()
    with pytest.raises(UserError, match="'3'"):
        open_data(tmp_path)


def test_csv_file_next_to_class_directories(tmp_path):
    files = [file for _, _, file in write_images(tmp_path, "{label}", ["train"])]
    assert "credits" not in get_notes(open_data(tmp_path))
    (tmp_path / "credits.csv").write_text("name,town\nnobody,nowhere\n")
    store = open_data(tmp_path)
    assert "credits.csv" in get_notes(store)
    assert store.split("all").classes == CLASS_NAMES
    rows = [f"{file.split('_')[1]}/{file},{'ab'[index % 2]}" for index, file in enumerate(files)]
    (tmp_path / "credits.csv").write_text("\n".join(["file,camera", *rows]))
    with pytest.raises(UserError, match=r"--form=list.*--form=classes"):
        open_data(tmp_path)
    assert open_data(tmp_path, DataOptions(form="list")).split("all").classes == ("a", "b")
    assert open_data(tmp_path, DataOptions(form="classes")).split("all").classes == CLASS_NAMES


@pytest.mark.parametrize("suffix", ["json", "txt"])
def test_class_lists_define_splits(tmp_path, suffix):
    write_class_directories(tmp_path / "images", 7, 2)
    expected = {"train": ("class0", "class3", "class6"), "val": ("class1", "class4"), "test": ("class2", "class5")}
    for split, classes in expected.items():
        json_text = json.dumps({"class_names": classes, "class_roots": [f"./images/{name}" for name in classes]})
        (tmp_path / f"{split}.{suffix}").write_text(json_text if suffix == "json" else "\n".join(classes))
    assert {split: open_data(tmp_path).split(split).classes for split in expected} == expected


@pytest.mark.parametrize(("images_key", "labels_key"), [("{}_images", "{}_labels"), ("x_{}", "y_{}")])
def test_single_npz_file(tmp_path, images_key, labels_key):
    arrays = {images_key.format(split): make_split_images(split) for split in IMAGES_PER_CLASS}
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=rf"{images_key.format('train')} \(uint8 \[12, 16, 16, 3\]\)"):
        open_data(tmp_path / "a.npz")
    labels = {
        labels_key.format(split): np.repeat(CLASS_NAMES, count)[:, None] for split, count in IMAGES_PER_CLASS.items()
    }
    np.savez(tmp_path / "a.npz", **arrays, **labels)
    assert_expected_splits(open_data(tmp_path / "a.npz"))


def test_cub_is_detected_with_zero_based_labels(tmp_path):
    for label, (class_id, split) in enumerate(sorted(benchmarks.get_class_splits("cub_closer_look").items())):
        write_class_images(tmp_path / "images" / f"{class_id[4:]}.Bird", make_pattern_images(label, 1))
        with (tmp_path / f"{split}.csv").open("a") as csv_file:
            csv_file.write(f"{class_id[4:]}.Bird/0.png,{label}\n")
    store = open_data(tmp_path)
    assert store.record["benchmark"] == "cub_closer_look"
    assert store.get_class_ids(store.split("test"))[0] == "cub-004"


def test_symlink_cycles_are_ignored(tmp_path):
    expected = open_data(write_class_directories(tmp_path / "a", 2, 3)).fingerprint
    for name, target in {"loop": "loop", "up": ".", "class0/loop.png": "loop.png", "class0/up": ".."}.items():
        (tmp_path / "a" / name).symlink_to(target)
    assert open_data(tmp_path / "a").fingerprint == expected


def test_reader_version_invalidates_cached_store(tmp_path, monkeypatch):
    current = open_data(write_class_directories(tmp_path, 2, 3))
    monkeypatch.setattr(sources, "_READER_VERSION", sources._READER_VERSION + 1)
    assert open_data(tmp_path).directory != current.directory


@pytest.mark.parametrize("class_count", [3, 16])
def test_duplicates_are_removed(tmp_path, class_count):
    clean = open_data(write_class_directories(tmp_path / "clean", class_count, 10))
    for directory in shutil.copytree(tmp_path / "clean", tmp_path / "duplicated").iterdir():
        write_class_images(directory, make_pattern_images(int(directory.name[5:]), 10), "copy of {}.tif")
    duplicated = open_data(tmp_path / "duplicated")
    assert duplicated.fingerprint == clean.fingerprint
    assert duplicated.get_summary()["copies"]["left_out"] == 10 * class_count


def test_cross_split_duplicate_is_kept_only_in_published_benchmark(tmp_path, monkeypatch):
    for label, (name, split) in enumerate(benchmarks.get_class_splits("cifar_fs").items()):
        write_class_images(tmp_path / name, make_pattern_images(label, 2))
        if split == "train":
            train_images = make_pattern_images(label, 1)
        elif split == "test":
            test_class = name
    write_class_images(tmp_path / test_class, train_images)
    assert open_data(tmp_path).get_summary()["copies"] == {"left_out": 1, "across_splits": 0, "across_classes": 0}
    monkeypatch.setitem(benchmarks.IMAGE_COUNTS, "cifar_fs", 200)
    published = open_data(tmp_path, DataOptions(side=16))
    assert published.get_summary()["copies"]["across_splits"] == 1
    assert len(published.split("test")) == 40


def test_split_overlap_is_detected_across_spellings(tmp_path):
    for label, directory in enumerate(("train/red_apple", "train/pear", "test/Red Apple", "test/plum")):
        write_class_images(tmp_path / directory, make_pattern_images(label, 2))
    with pytest.raises(UserError, match=r"'Red Apple' \(train and test"):
        open_data(tmp_path)


@pytest.mark.parametrize(
    ("class_names", "reference_name", "is_match"),
    [
        ("017.Black_Tern", "black tern", True),
        ("Café", "cafe", True),
        ("007", "7", True),
        ("class_01", "Class 1", True),
        ("A", "a", False),
        ("C++", "C--", False),
        ("1-2", "12", False),
        ("v1.01", "v1.1", False),
        ("10 euro,50 euro", "20 euro", False),
    ],
)
def test_match_class_names(class_names, reference_name, is_match):
    assert bool(names.match_class_names(class_names.split(","), [reference_name])) == is_match
    assert bool(names.match_class_names([reference_name], class_names.split(","))) == is_match


@given(
    st.lists(st.from_regex(r"[a-z]{3,6}", fullmatch=True), min_size=1, max_size=3),
    st.sampled_from(" _-"),
    st.integers(0, 999),
)
def test_class_name_matches_numbered_title_case_variant(words, separator, number):
    variant = f"{number:03}.{separator.join(words).title()}"
    assert names.match_class_names([variant, "unrelated9"], [" ".join(words)]) == {variant: " ".join(words)}


@pytest.mark.parametrize("table", ["id,name\n0,elm\n1,oak", "id,label\n0,elm\n1,oak", "id,age,town\n0,3,a\n1,3,a"])
def test_unrelated_tables_and_unlabelled_images_are_skipped_with_notes(tmp_path, table):
    for label, name in enumerate((*CLASS_NAMES, "Unlabeled", ".")):
        write_class_images(tmp_path / "files" / name, make_pattern_images(label, 2))
    for name in ("files/table.csv", "meta/train.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(table)
    store = open_data(tmp_path)
    assert store.split("all").classes == CLASS_NAMES
    assert all(name in get_notes(store) for name in ("table.csv", "meta/train.txt", "Unlabeled", "0.png, 1.png"))


def test_benchmark_classes_in_custom_split_directories(tmp_path):
    for label, name in enumerate(benchmarks.get_class_splits("cifar_fs")):
        write_class_images(tmp_path / "train" / name, make_pattern_images(label, 2)[:1])
        write_class_images(tmp_path / "test" / name, make_pattern_images(label, 2)[1:])
    store = open_data(tmp_path)
    assert "--benchmark=cifar_fs" in get_notes(store)
    assert len(store.split("test").classes) == 100
    assert open_data(tmp_path, DataOptions("cifar_fs")).split("test").counts.tolist() == [2] * 20
