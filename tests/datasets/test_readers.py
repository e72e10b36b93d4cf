"""The same images give the same store in every layout."""

import csv
import types

import forms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import make_pattern_images, read_directory_contents, write_class_directories, write_class_images

from fsljax import UserError, open_data
from fsljax.datasets import benchmarks
from fsljax.datasets.label_list import read_label_list
from fsljax.datasets.listing import DataOptions

CIFAR_WRITERS = {
    "binary": forms.write_cifar_binary,
    "python": forms.write_cifar_python,
    "tar": forms.make_archive_writer(forms.write_cifar_python, "gztar"),
    "bertinetto": forms.write_bertinetto_layout,
    "cifar pickles": forms.write_cifar_fs_pickles,
}
ANY_SIZE_WRITERS = {
    "zip": forms.make_archive_writer(forms.write_split_directories, "zip"),
    "class directories": forms.write_flat_directories,
    "split directories": forms.write_split_directories,
    "mini pickles": forms.write_mini_imagenet_pickles,
    "ren cache": forms.write_ren_cache,
    "tiered png": forms.write_tiered_png_pickles,
    "tiered npz": forms.write_tiered_npz,
    "csv": forms.write_csv_lists,
    "feat csv": forms.write_feat_lists,
}
ALL_WRITERS = CIFAR_WRITERS | ANY_SIZE_WRITERS


def assert_store_contains(store, data, check_names=True):
    for name, classes in data.items():
        split = store.split(name)
        np.testing.assert_array_equal(split.pictures(), np.concatenate(list(classes.values())))
        assert split.counts.tolist() == [len(images) for images in classes.values()]
        if check_names:
            assert store.get_class_ids(split) == tuple(classes)


@pytest.fixture(scope="module")
def fingerprints():
    """The first fingerprint seen for every image size."""
    return {}


@pytest.mark.parametrize(
    ("layout", "image_size"),
    [*((layout, 32) for layout in ALL_WRITERS), *((layout, 21) for layout in ANY_SIZE_WRITERS)],
)
def test_all_layouts_give_the_same_store(tmp_path, fingerprints, layout, image_size):
    data = forms.make_benchmark_data(image_size=image_size)
    root = tmp_path / "data"
    root.mkdir()
    path = ALL_WRITERS[layout](root, data) or root
    original_contents = read_directory_contents(root)
    store = open_data(path)
    assert_store_contains(store, data, check_names=layout != "tiered npz")
    assert store.fingerprint == fingerprints.setdefault(image_size, store.fingerprint)
    assert read_directory_contents(root) == original_contents


def test_benchmark_splits_have_published_class_counts():
    class_counts = {
        name: [list(benchmarks.get_class_splits(name).values()).count(split) for split in benchmarks.SPLITS]
        for name in benchmarks.BENCHMARKS
    }
    assert class_counts["cifar_fs"] == class_counts["mini_imagenet"] == [64, 16, 20]
    assert class_counts["tiered_imagenet"] == [351, 97, 160]
    assert class_counts["cub_feat"] == class_counts["cub_closer_look"] == [100, 50, 50]


def test_cub_conventions(tmp_path):
    data = forms.make_benchmark_data("cub_feat", 2, 16)
    forms.write_cub(tmp_path, data)
    cropped = open_data(tmp_path, DataOptions("cub_feat"))
    assert_store_contains(cropped, data)
    assert cropped.get_summary()["box_crop"]
    uncropped = open_data(tmp_path)
    assert uncropped.record["benchmark"] == "cub_closer_look"
    assert uncropped.record["side"] == 20
    assert uncropped.record["box_crop"] is False
    assert uncropped.split("test").classes[0].startswith("004.")
    assert open_data(tmp_path, DataOptions("cub", box_crop="yes")).record["side"] == 16


def test_benchmarks_are_read_from_imagenet_directory(tmp_path):
    synsets = sorted({*benchmarks.get_class_splits("mini_imagenet"), *benchmarks.get_class_splits("tiered_imagenet")})
    images = {name: make_pattern_images(label, 3) for label, name in enumerate(synsets)}
    root = tmp_path / "imagenet"
    for name in synsets:
        for image_id, image in zip((9, 10, 200), images[name], strict=True):
            write_class_images(root / "train" / name, [image], f"{name}_{image_id}.JPEG")
    with pytest.raises(UserError, match="Ravi's"):
        open_data(root)

    def get_expected_data(benchmark, indices):
        data = {split: {} for split in benchmarks.SPLITS}
        for name, split in sorted(benchmarks.get_class_splits(benchmark).items()):
            data[split][name] = images[name][indices]
        return data

    assert_store_contains(
        open_data(root, DataOptions("tiered_imagenet")), get_expected_data("tiered_imagenet", [0, 1, 2])
    )
    mini_data = get_expected_data("mini_imagenet", [0, 2])
    for split, classes in mini_data.items():
        rows = [f"{name}{rank:08}.jpg,{name}" for name in classes for rank in (1, 3)]
        (tmp_path / f"{split}.csv").write_text("\n".join(["filename,label", *rows]))
    assert_store_contains(open_data(root, DataOptions("mini_imagenet", lists=str(tmp_path))), mini_data)


def test_tfds_source_is_read_in_original_order(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    tfds = pytest.importorskip("tensorflow_datasets")
    data = forms.make_benchmark_data(images_per_class=3)
    classes = forms.merge_splits(data)

    class LocalCifar(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "id": tfds.features.Text(),
                "image": tfds.features.Image(),
                "label": tfds.features.ClassLabel(names=classes),
            }
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {"train": self._generate_examples("train", [0, 1]), "test": self._generate_examples("test", [2])}

        def _generate_examples(self, split, rows):
            for index, (row, name) in enumerate((row, name) for row in rows for name in classes):
                yield index, {"id": f"{split}_{index:05}", "image": forms.encode_png(classes[name][row]), "label": name}

    LocalCifar(file_format="array_record").download_and_prepare()
    store = open_data("tfds:local_cifar")
    assert_store_contains(store, data)
    assert store.record["benchmark"] == "cifar_fs"


def test_tfds_cub_labels_are_converted_to_one_based(monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    records = [{"image": forms.encode_png(make_pattern_images(label, 1)[0]), "label": label} for label in range(200)]
    builder = types.SimpleNamespace(
        name="caltech_birds2011",
        data_dir="nowhere",
        is_prepared=lambda: True,
        info=types.SimpleNamespace(features={"image": None, "label": tfds.features.ClassLabel(num_classes=200)}),
        as_data_source=lambda decoders: {"train": records},
    )
    monkeypatch.setattr(tfds, "builder", lambda name: builder)
    store = open_data("tfds:caltech_birds2011")
    assert store.record["benchmark"] == "cub_closer_look"
    # The first test class is CUB's class 4, which has the TFDS label 3.
    np.testing.assert_array_equal(store.split("test").pictures(0), make_pattern_images(3, 1)[0])


def test_custom_data_is_split_by_class(class_directories):
    store = open_data(class_directories)
    classes = [set(store.split(name).classes) for name in benchmarks.SPLITS]
    assert [len(split_classes) for split_classes in classes] == [8, 5, 5]
    assert len(set.union(*classes)) == 18


def test_unlabelled_test_directory_is_skipped(tmp_path, class_directories):
    write_class_directories(tmp_path / "train", 18, 20)
    write_class_images(tmp_path / "test", make_pattern_images(0, 2))
    store = open_data(tmp_path)
    assert store.fingerprint == open_data(class_directories).fingerprint
    assert "no split" in store.record["notes"][0]


def test_images_are_held_out_when_there_are_few_classes(tmp_path):
    write_class_images(write_class_directories(tmp_path, 3, 10) / "train", make_pattern_images(9, 1))
    store = open_data(tmp_path)
    assert store.get_summary()["held_out"] == "pictures"
    assert [store.split(name).counts.tolist() for name in (*benchmarks.SPLITS, "all")] == [
        [6, 6, 6, 1],
        [2] * 3,
        [2] * 3,
        [10, 10, 10, 1],
    ]
    assert len({row for name in benchmarks.SPLITS for row in store.split(name).index["row"]}) == 31


def test_mixed_image_sizes_keep_aspect_ratio_and_resolution(tmp_path):
    write_class_images(tmp_path / "wide", [make_pattern_images(0, 1, 400)[0, :200]])
    write_class_images(tmp_path / "small", make_pattern_images(1, 1))
    split = open_data(tmp_path).split("train")
    assert split.pictures().shape == (2, 224, 224, 3)
    assert split.aspects.tolist() == [1, 2]


VALID_CSV = "filename,label\nimg/é 0.png,Café\nimg/é 1.png,Café\nimg/b0.png,tea\n"
CSV_VARIANTS = {
    "byte-order mark": VALID_CSV.encode("utf-8-sig"),
    "utf-16 tabs": VALID_CSV.replace(",", "\t").encode("utf-16"),
    "windows": VALID_CSV.replace("\n", "\r\n").replace(",", ";").replace("/", "\\").encode("utf-8-sig"),
    "utf-16 big-endian": ("\ufeff" + VALID_CSV).encode("utf-16-be"),
    "old mac": VALID_CSV.replace("\n", "\r").encode(),
    "letter case": VALID_CSV.replace("filename,label", "File Name, LABEL").replace("img/b0.png", "IMG/B0.PNG").encode(),
    "title and blanks": ("sep=,\nMy photos,\n\n" + VALID_CSV.replace("\n", "\n,\n\n")).encode(),
    "decomposed": VALID_CSV.replace("é", "e\u0301").encode(),
    "no header": VALID_CSV.partition("\n")[2].encode(),
    "other columns": 'n,label,filename\n1,"tea",img/b0.png\n2,Café , img/é 1.png\n3,Café,img/é 0.png'.encode(),
}


@pytest.fixture
def list_path(tmp_path):
    """The path of a list that is not yet written, next to the images of `VALID_CSV`."""
    write_class_images(tmp_path / "img", make_pattern_images(0, 2), "é {}.png")
    write_class_images(tmp_path / "img", make_pattern_images(1, 1), "b{}.png")
    return tmp_path / "list.csv"


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_the_same_store(list_path, variant):
    list_path.write_bytes(CSV_VARIANTS[variant])
    assert_store_contains(
        open_data(list_path), {"train": {"Café": make_pattern_images(0, 2), "tea": make_pattern_images(1, 1)}}
    )


@pytest.mark.parametrize(("label", "encoding"), [("чай", "cp1251"), ("thé", "cp1252"), ("茶", "shift_jis")])
def test_legacy_encoding_is_rejected(list_path, label, encoding):
    list_path.write_bytes(f"filename,label\nimg/a.png,a\nimg/b0.png,{label}\n".encode(encoding))
    for data in (list_path, list_path.parent):
        with pytest.raises(UserError, match=r"list\.csv, line 3.*Save the file as UTF-8"):
            open_data(data)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_CSV + "img/gone.png,tea", "gone.png.*line 5"),
        (VALID_CSV + "img/b0.png,Café", "line 5.*already listed"),
        (VALID_CSV.replace("1.png,Café", "1.png,café"), "letter case"),
        (VALID_CSV.replace("1.png,Café", "1.png,Café."), "full stop"),
        (VALID_CSV.replace("1.png,Café", "1.png,Ｃafé"), "width"),
        (VALID_CSV.replace(",tea", ","), "line 4.*lacks"),
        (VALID_CSV.replace("0.png,Café", '0.png,"Café'), "quotation"),
        ("a,b,c\n1,2,3", "no header"),
        ("", "no header"),
        (VALID_CSV.replace(",tea", ",tea, green"), "line 4.*more cells"),
        ("filename,colour,size\nimg/b0.png,red,3", "colour, size.*--label-column"),
        ("filename,oak,elm\nimg/b0.png,1,1", "line 2 marks oak, elm"),
        ("filename,label,use\nimg/b0.png,a,train\nimg/é 0.png,b,test\nimg/é 1.png,b,tset", "line 4.*'tset'"),
    ],
)
def test_invalid_csv_error_names_the_cause(list_path, text, message):
    list_path.write_text(text, "utf-8")
    with pytest.raises(UserError, match=message):
        open_data(list_path)


@given(
    st.lists(st.from_regex(r'[a-zé][a-z,;" é]{0,6}[a-z]', fullmatch=True), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_csv_round_trip(tmp_path_factory, labels, delimiter):
    path = tmp_path_factory.mktemp("csv") / "list.csv"
    rows = [(f"{index}.png", label) for index, label in enumerate(labels)]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("filename", "label"), *rows])
    assert [(row.file, row.label) for row in read_label_list(path, DataOptions()).rows] == rows


def test_glyphs_are_in_every_font():
    from matplotlib.ft2font import FT2Font

    from fsljax.datasets.readers import glyphs

    assert len(set(glyphs.CHARACTERS)) == len(glyphs.CHARACTERS)
    for path in glyphs.list_font_files():
        assert set(map(ord, glyphs.CHARACTERS)) <= set(FT2Font(path).get_charmap())
