"""Writes one data set, given as {split: {class name: images}}, in every supported layout.

A writer takes (root, data). It returns the path to open, or None if that is `root`.
"""

import io
import pickle
import shutil

import numpy as np
from PIL import Image
from samples import make_pattern_images, write_class_images

from fsljax.datasets import benchmarks


def make_benchmark_data(benchmark="cifar_fs", images_per_class=3, image_size=32):
    data = {split: {} for split in benchmarks.SPLITS}
    for label, (name, split) in enumerate(sorted(benchmarks.get_class_splits(benchmark).items())):
        data[split][name] = make_pattern_images(label, images_per_class, image_size)
    return data


def merge_splits(data):
    """Return the images of all splits by class name, in sorted order."""
    return dict(sorted(item for classes in data.values() for item in classes.items()))


def interleave_classes(classes, labels_by_name=None):
    """Return images and integer labels with the classes interleaved, as in real files."""
    labels = [labels_by_name[name] for name in classes] if labels_by_name else list(range(len(classes)))
    stacked = np.stack(list(classes.values()), axis=1)
    return stacked.reshape(-1, *stacked.shape[2:]), labels * len(stacked)


def write_pickle(path, value, protocol=2):
    path.write_bytes(pickle.dumps(value, protocol))


def encode_png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


def write_cifar_binary(root, data):
    images, labels = interleave_classes(merge_splits(data))
    records = np.column_stack([np.zeros(len(labels)), labels, images.transpose(0, 3, 1, 2).reshape(len(labels), -1)])
    records[:-100].astype(np.uint8).tofile(root / "train.bin")
    records[-100:].astype(np.uint8).tofile(root / "test.bin")


def write_cifar_python(root, data):
    images, labels = interleave_classes(merge_splits(data))
    rows = images.transpose(0, 3, 1, 2).reshape(len(labels), -1)
    write_pickle(root / "train", {b"data": rows[:-100], b"fine_labels": labels[:-100]})
    write_pickle(root / "test", {b"data": rows[-100:], b"fine_labels": labels[-100:]})
    write_pickle(root / "meta", {b"fine_label_names": [name.encode() for name in merge_splits(data)]})


def make_archive_writer(write_layout, archive_format):
    """Return a writer that archives the output of `write_layout` inside a wrapper directory."""

    def write_archive(root, data):
        staging_directory = root.parent / "staging"
        (staging_directory / "wrapper").mkdir(parents=True)
        write_layout(staging_directory / "wrapper", data)
        return shutil.make_archive(root / "archive", archive_format, staging_directory)

    return write_archive


def write_flat_directories(root, data):
    for name, images in merge_splits(data).items():
        write_class_images(root / name, images)


def write_split_directories(root, data):
    for directory, classes in zip(("meta-train", "Validation", "test"), data.values(), strict=True):
        write_flat_directories(root / directory, {"": classes})


def write_bertinetto_layout(root, data):
    write_flat_directories(root / "data", data)
    (root / "splits" / "bertinetto").mkdir(parents=True)
    for split, classes in data.items():
        (root / "splits" / "bertinetto" / f"{split}.txt").write_text("\r\n".join(reversed(classes)) + "\r\n\r\n")


def write_cifar_fs_pickles(root, data):
    labels_by_name = {name: index for index, name in enumerate(merge_splits(data))}
    for split, classes in data.items():
        images, labels = interleave_classes(classes, labels_by_name)
        write_pickle(root / f"CIFAR_FS_{split}.pickle", {"data": images, "labels": labels})


def write_mini_imagenet_pickles(root, data):
    labels_by_name = {name: 500 - 3 * index for index, name in enumerate(merge_splits(data))}
    classes_by_file = {
        "train_phase_train": data["train"],
        "val": data["val"],
        "test": data["test"],
        # The reader must ignore these two.
        "train_phase_val": data["train"],
        "train_phase_test": data["train"],
    }
    for file_suffix, classes in classes_by_file.items():
        images, labels = interleave_classes(classes, labels_by_name)
        content = {"data": images, "labels": labels, "catname2label": {name: labels_by_name[name] for name in classes}}
        write_pickle(root / f"miniImageNet_category_split_{file_suffix}.pickle", content)


def write_ren_cache(root, data):
    for split, classes in zip(("train", "validation", "test"), data.values(), strict=True):
        images, labels = interleave_classes(classes)
        rows = {name.encode(): np.flatnonzero(np.equal(labels, label)).tolist() for label, name in enumerate(classes)}
        write_pickle(root / f"mini-imagenet-cache-{split}.pkl", {b"image_data": images, b"class_dict": rows}, 4)


def write_tiered_png_pickles(root, data):
    for split, classes in data.items():
        images, labels = interleave_classes(classes)
        encoded_images = [np.frombuffer(encode_png(image), np.uint8)[:, None] for image in images]
        annotations = {"label_specific": np.array(labels), "label_specific_str": list(classes)}
        write_pickle(root / f"{split}_images_png.pkl", encoded_images)
        write_pickle(root / f"{split}_labels.pkl", annotations)


def write_tiered_npz(root, data):
    for split, classes in data.items():
        images, labels = interleave_classes(classes)
        np.savez(root / f"{split}_images.npz", images=images[..., ::-1])
        write_pickle(root / f"{split}_labels.pkl", {"labels": labels})


def write_csv_lists(root, data, image_directory="images", list_directory=".", header="filename,label", row_suffix=""):
    (root / list_directory).mkdir(exist_ok=True)
    for split, classes in data.items():
        rows = []
        for name, images in classes.items():
            write_class_images(root / image_directory, images, name + "_{}.png")
            rows += [f"{name}_{index}.png,{name}{row_suffix}" for index in range(len(images))]
        (root / list_directory / f"{split}.csv").write_text("\n".join([header, *reversed(rows)]))


def write_feat_lists(root, data):
    header = "filename, label, attributes"
    write_csv_lists(root, data, image_directory=".", list_directory="split", header=header, row_suffix=", 0.5" * 28)


def write_cub(root, data):
    """Pad every image, and give it a bounding box that excludes the padding."""
    name_lines = []
    box_lines = []
    for name, images in merge_splits(data).items():
        directory = f"{name.removeprefix('cub-')}.Bird_{name}"
        write_class_images(root / "images" / directory, np.pad(images, ((0, 0), (3, 1), (2, 2), (0, 0))), "{}.jpg")
        for index, image in enumerate(images):
            image_id = len(name_lines) + 1
            name_lines.append(f"{image_id} {directory}/{index}.jpg")
            box_lines.append(f"{image_id} 2.0 3.0 {len(image)}.0 {len(image)}.0")
    (root / "images.txt").write_text("\n".join(name_lines))
    (root / "bounding_boxes.txt").write_text("\n".join(box_lines))
