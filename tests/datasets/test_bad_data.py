"""Invalid data raises an error that names the cause, and leaves no partial store."""

import collections
import functools
import hashlib
import http.server
import io
import os
import pickle
import socket
import tarfile
import threading
import zipfile
from pathlib import Path

import forms
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from samples import make_pattern_images, write_class_directories, write_class_images

from fsljax import UserError, open_data
from fsljax.datasets import archives, prepare
from fsljax.datasets.listing import DataOptions
from fsljax.datasets.safe_pickle import load_dict_or_list


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FSLJAX_HOME", str(directory))
    return directory


def list_stores(cache_directory):
    return [path for path in (cache_directory / "stores").iterdir() if path.is_dir()]


def test_error_lists_all_unreadable_images(tmp_path, cache_directory, cli):
    write_class_directories(tmp_path, 3, 4)
    (tmp_path / "class0" / "empty.jpg").touch()
    (tmp_path / "class2" / "truncated.png").write_bytes((tmp_path / "class2" / "0.png").read_bytes()[:200])
    assert cli("data", tmp_path).assert_error("empty.jpg", "truncated.png", "--skip-unreadable")
    assert not list_stores(cache_directory)
    summary = cli("data", tmp_path, "--skip-unreadable", "--json").json
    assert "truncated.png" in str(summary["notes"])
    assert summary["fingerprint"] == open_data(write_class_directories(tmp_path / ".clean", 3, 4)).fingerprint


def test_rare_corrupt_file_is_skipped_with_note(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "_MIN_IMAGES_FOR_PROCESSES", 1000)
    write_class_directories(tmp_path, 2, 500)
    (tmp_path / "class0" / "7 copy.png").touch()
    store = open_data(tmp_path)
    assert "7 copy.png" in str(store.record["notes"])
    np.testing.assert_array_equal(
        store.split("all").pictures(), np.concatenate([make_pattern_images(0, 500), make_pattern_images(1, 500)])
    )


def test_partially_overlapping_splits_are_rejected(tmp_path):
    write_class_directories(tmp_path / "train", 3, 2)
    write_class_directories(tmp_path / "test", 2, 2, first=2)
    with pytest.raises(UserError, match="class2"):
        open_data(tmp_path)


def test_empty_directory_single_class_and_missing_path_are_rejected(tmp_path, cli):
    assert cli("data", tmp_path).assert_error("no data set")
    write_class_directories(tmp_path, 1, 3)
    assert cli("data", tmp_path).assert_error("at least 2")
    assert cli("data", tmp_path / "typo").assert_error("typo")
    assert cli("data", "mini_imagenet").assert_error("--data=PATH")


@pytest.mark.parametrize("name", ["a.tar.gz", "a.zip", "train.pickle"])
def test_html_file_is_rejected(tmp_path, name):
    (tmp_path / name).write_text("\n<!DOCTYPE html><html>Quota exceeded</html>")
    with pytest.raises(UserError, match="web page"):
        open_data(tmp_path / name)


@pytest.mark.parametrize(
    "write_layout",
    [
        *(
            forms.make_archive_writer(forms.write_flat_directories, archive_format)
            for archive_format in ("tar", "gztar", "zip")
        ),
        forms.write_cifar_binary,
        forms.write_cifar_python,
        forms.write_tiered_npz,
    ],
)
def test_truncated_file_is_rejected(tmp_path, cache_directory, write_layout):
    root = tmp_path / "data"
    root.mkdir()
    write_layout(root, forms.make_benchmark_data())
    largest_file = max(root.iterdir(), key=lambda path: path.stat().st_size)
    os.truncate(largest_file, largest_file.stat().st_size // 1024 * 512)
    with pytest.raises(UserError, match="is truncated"):
        open_data(root)
    assert not list_stores(cache_directory)


@pytest.mark.parametrize("is_symlink", [False, True])
def test_tar_cannot_write_outside_output_directory(tmp_path, is_symlink):
    member = tarfile.TarInfo("out" if is_symlink else "../escaped")
    if is_symlink:
        member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "a.tar", "w") as tar_file:
        tar_file.addfile(member, io.BytesIO())
    with pytest.raises(UserError, match="outside the output directory"):
        archives.extract_archive(tmp_path / "a.tar", tmp_path / "inside")
    assert not (tmp_path / "escaped").exists()


def test_zip_cannot_write_outside_output_directory(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zip_file:
        zip_file.writestr("../escaped", "x")
    archives.extract_archive(tmp_path / "a.zip", tmp_path / "inside")
    assert not (tmp_path / "escaped").exists()


def test_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    forms.write_pickle(tmp_path / "train.pickle", {"data": Payload()})
    with pytest.raises(UserError, match="mkdir"):
        open_data(tmp_path)
    assert not (tmp_path / "ran").exists()


@given(st_numpy.arrays(st.sampled_from(["u1", "<i8", ">i4", "U3"]), st_numpy.array_shapes(min_side=0)), st.booleans())
def test_all_pickle_protocols_load(tmp_path_factory, array, transposed):
    if transposed:
        array = array.T
    path = tmp_path_factory.mktemp("pickle") / "a.pkl"
    builtin_values = [
        np.int64(3),
        np.str_("é"),
        b"",
        b"\xff",
        {1},
        range(3),
        collections.defaultdict(list, a=[1]),
        bytearray(b"a"),
    ]
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        content = pickle.dumps({"array": array, "builtin_values": builtin_values}, protocol)
        # Before protocol 4 names end at a newline, so NumPy 1's module name can be substituted.
        if protocol in (1, 3):
            content = content.replace(b"numpy._core", b"numpy.core")
        path.write_bytes(content)
        loaded = load_dict_or_list(path)
        np.testing.assert_array_equal(loaded["array"], array)
        assert loaded["builtin_values"] == builtin_values


def test_python_2_pickle_loads(tmp_path):
    (tmp_path / "a.pkl").write_bytes(
        b"(dS'data'\ncnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR"
        b"(I1\n(I2\ntcnumpy\ndtype\n(S'u1'\nI0\nI1\ntR(I3\nS'|'\nNNNI-1\nI-1\nI0\ntbI00\nS'\\xff\\x01'\ntbs."
    )
    assert load_dict_or_list(tmp_path / "a.pkl")["data"].tolist() == [255, 1]


def test_store_is_rebuilt_when_source_changes(tmp_path, cache_directory):
    first_store = open_data(write_class_directories(tmp_path, 2, 3))
    original_mtime = (first_store.directory / "pixels.npy").stat().st_mtime_ns
    assert (open_data(tmp_path).directory / "pixels.npy").stat().st_mtime_ns == original_mtime
    write_class_images(tmp_path / "class0", make_pattern_images(5, 1))
    np.testing.assert_array_equal(open_data(tmp_path).split("train").pictures(0), make_pattern_images(5, 1)[0])
    assert len(list_stores(cache_directory)) == 1


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="psutil cannot list memory maps here")
def test_outdated_store_is_not_memory_mapped_while_replaced(tmp_path, monkeypatch):
    directory = open_data(write_class_directories(tmp_path, 2, 3)).directory
    original_rename = Path.rename
    mapped_paths = []

    def record_and_rename(path, target):
        mapped_paths.extend(mapping.path for mapping in psutil.Process().memory_maps())
        return original_rename(path, target)

    write_class_images(tmp_path / "class0", make_pattern_images(5, 1))
    monkeypatch.setattr(Path, "rename", record_and_rename)
    open_data(tmp_path)
    assert mapped_paths and not [path for path in mapped_paths if path.startswith(str(directory))]


@pytest.mark.parametrize(("encoding", "is_readable"), [("utf-8", True), ("cp866", False)])
def test_zip_names_without_the_utf8_flag(tmp_path, encoding, is_readable):
    name = "ель".encode(encoding)
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w") as zip_file:
        for label, directory in enumerate(("#" * len(name), "oak")):
            zip_file.writestr(f"{directory}/0.png", forms.encode_png(make_pattern_images(label, 1)[0]))
    path.write_bytes(path.read_bytes().replace(b"#" * len(name) + b"/", name + b"/"))
    if is_readable:
        assert open_data(path).split("all").classes == ("oak", "ель")
    else:
        with pytest.raises(UserError, match="not UTF-8"):
            open_data(path)


def test_interrupted_preparation_leaves_no_store(tmp_path, cache_directory, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(prepare.deduplication, "count_duplicates", raise_interrupt)
        open_data(write_class_directories(tmp_path, 2, 3))
    assert not list_stores(cache_directory)
    assert len(open_data(tmp_path).split("all")) == 6


def test_insufficient_disk_space_is_rejected_before_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare.shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(100))
    with pytest.raises(UserError, match="FSLJAX_HOME"):
        open_data(write_class_directories(tmp_path, 2, 3), DataOptions())


@pytest.fixture
def served_archive(tmp_path, monkeypatch):
    """Serve a CIFAR-100 archive locally, and redirect the download of `cifar_fs` to it."""
    root = tmp_path / "www"
    root.mkdir()
    archive = Path(forms.make_archive_writer(forms.write_cifar_python, "gztar")(root, forms.make_benchmark_data()))
    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/{archive.name}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setitem(
        archives.DOWNLOADS, "cifar", archives.Download(url, hashlib.md5(archive.read_bytes()).hexdigest())
    )
    yield archive
    server.shutdown()
    server.server_close()


def test_download_is_cached(served_archive):
    first_store = open_data("cifar_fs")
    served_archive.unlink()
    assert len(first_store.split("test")) == 60
    assert open_data("cifar_fs").fingerprint == first_store.fingerprint


def test_download_with_wrong_checksum_is_discarded(served_archive, cache_directory):
    served_archive.write_text("<html>Sign in</html>")
    with pytest.raises(UserError, match=r"checksum.*--data="):
        open_data("cifar_fs")
    assert not list((cache_directory / "downloads").iterdir())


def test_failed_download_reports_url(monkeypatch, cli):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}/cifar.tar.gz"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(archives.DOWNLOADS, "cifar", archives.Download(url, "0" * 32))
        assert cli("data", "cifar_fs").assert_error(url, "--data=")
