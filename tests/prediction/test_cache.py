"""The disk cache of image features."""

import contextlib
import os
import sqlite3

import numpy as np
import pytest
from samples import make_pattern_images, write_class_images

import fsljax
from fsljax.prediction import cache


@pytest.fixture
def count_misses(tiny_model_directory, tmp_path, monkeypatch):
    """A function that encodes six files through the cache, checks the features, and returns the cache miss count."""
    monkeypatch.setenv("FSLJAX_HOME", str(tmp_path / "home"))
    write_class_images(tmp_path, make_pattern_images(0, 6), "{}.png")
    paths = [str(tmp_path / f"{index}.png") for index in range(6)]
    default_model = fsljax.load(tiny_model_directory)
    encode_batches = cache.encode_batches
    miss_counts = []

    def record_and_encode(encoder, missed_paths, errors):
        miss_counts.append(len(missed_paths))
        return encode_batches(encoder, missed_paths, errors)

    def encode_and_count(model=default_model, kind="pooled"):
        features = cache.encode_files(model, kind, paths).features
        np.testing.assert_array_equal(features, model.embed(paths, tuned=kind == "tuned"))
        return miss_counts.pop()

    monkeypatch.setattr(cache, "encode_batches", record_and_encode)
    return encode_and_count


def test_only_changed_files_are_encoded_again(count_misses, tmp_path):
    assert (count_misses(), count_misses()) == (6, 0)
    original_status = os.stat(tmp_path / "0.png")
    write_class_images(tmp_path, make_pattern_images(1, 1))
    os.utime(tmp_path / "0.png", ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    assert (count_misses(), count_misses()) == (1, 0)


def test_cache_key_includes_size_precision_and_feature_kind(count_misses, tiny_model_directory):
    model = fsljax.load(tiny_model_directory)
    for variant in (model, model.at(size=24), model.at(precision="bfloat16")):
        assert count_misses(variant) == 6
    assert count_misses(model, "tuned") == 6
    assert count_misses(model) == 0


def test_file_that_changes_while_it_is_read_is_not_cached(count_misses, tmp_path, monkeypatch):
    original_bytes = (tmp_path / "0.png").read_bytes()
    encode_batches = cache.encode_batches

    def overwrite_and_encode(*arguments):
        write_class_images(tmp_path, make_pattern_images(1, 1))
        return encode_batches(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(cache, "encode_batches", overwrite_and_encode)
        count_misses()
    (tmp_path / "0.png").write_bytes(original_bytes)
    assert count_misses() == 1


def test_cache_is_bounded_and_its_failures_are_ignored(count_misses, tmp_path, monkeypatch):
    database_path = tmp_path / "home/pictures/features.sqlite"
    count_misses()
    database_path.write_bytes(b"corrupt" * 999)
    assert (count_misses(), count_misses()) == (6, 0)

    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 100_000)
    for batch_index in range(20):
        cache._write_rows("model", {f"{batch_index}-{index}": np.zeros(1000, np.float32) for index in range(10)})
    assert database_path.stat().st_size < 120_000
    assert cache._read_rows("model", ["0-0", "19-9"]).keys() == {"19-9"}

    monkeypatch.setenv("FSLJAX_HOME", str(tmp_path / "0.png"))  # not a directory
    assert count_misses() == 6


@pytest.mark.parametrize(
    "corrupt_blob",
    [lambda blob: blob[:-24] + bytes(12) + blob[-12:], lambda blob: b"", lambda blob: blob[:50], lambda blob: None],
    ids=["partly zeroed", "empty", "truncated", "null"],
)
def test_only_the_corrupt_row_is_encoded_again(count_misses, tmp_path, corrupt_blob):
    count_misses()
    with contextlib.closing(sqlite3.connect(tmp_path / "home/pictures/features.sqlite")) as database, database:
        key, blob = database.execute("SELECT key, npy FROM features").fetchone()
        database.execute("UPDATE features SET npy = ? WHERE key = ?", [corrupt_blob(blob), key])
    assert (count_misses(), count_misses()) == (1, 0)


@pytest.mark.parametrize("flush_interval", [0, 1e9], ids=["periodic flush", "flush on interrupt"])
def test_interrupted_encoding_keeps_finished_batches(tiny_model_directory, tmp_path, monkeypatch, flush_interval):
    monkeypatch.setenv("FSLJAX_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(cache, "_FLUSH_INTERVAL_SECONDS", flush_interval)
    model = fsljax.load(tiny_model_directory)
    encoder = model.get_encoder("pooled")
    write_class_images(tmp_path, make_pattern_images(0, 4 * encoder.batch_size))
    paths = [str(tmp_path / f"{index}.png") for index in range(4 * encoder.batch_size)]
    cached_counts = []

    def count_cached_rows():
        return len(cache._read_rows(model.get_cache_key("pooled"), cache.hash_files(paths)))

    def encode_or_interrupt(images):
        cached_counts.append(count_cached_rows())
        if len(cached_counts) == 4:
            raise KeyboardInterrupt
        return encoder.function(images)

    with pytest.raises(KeyboardInterrupt):
        cache.encode_files(model, "pooled", paths, encoder._replace(function=encode_or_interrupt))
    # The third batch was still in flight.
    assert count_cached_rows() == 2 * encoder.batch_size
    assert cached_counts[-1] == (0 if flush_interval else 2 * encoder.batch_size)
    np.testing.assert_array_equal(cache.encode_files(model, "pooled", paths).features, model.embed(paths, tuned=False))
