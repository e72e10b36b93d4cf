"""Repeated sorting into directories, interleaved with the user's manual corrections."""

import json
import os
import shutil
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsljax import files, migrations
from fsljax.outputs import manifest
from fsljax.outputs.sorting import UNSURE_DIRECTORY, SortResult, copy_into_directories, make_directory_names

CLASSES = ("cat", "dog")


class Workspace:
    """Source files, which hold text instead of pixels, and the directory that they are sorted into."""

    def __init__(self, root, file_count=4):
        self.source_directory = root / "images"
        self.output_directory = root / "sorted"
        self.paths = [self.write_source(f"{index}.jpg", f"image {index}") for index in range(file_count)]

    def write_source(self, name, content):
        path = self.source_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        return str(path)

    def sort_into(self, *subdirectories, classes=CLASSES, **options):
        destinations = dict(zip(self.paths, subdirectories, strict=True))
        return copy_into_directories(self.output_directory, destinations, classes, **options)

    def move_copy(self, old_path, new_path):
        (self.output_directory / new_path).parent.mkdir(exist_ok=True)
        (self.output_directory / old_path).rename(self.output_directory / new_path)

    def read_copies(self):
        """Returns the content of each file in the output directory, by relative path."""
        paths = [
            path for path in self.output_directory.rglob("*") if path.is_file() and path.name != manifest.FILE_NAME
        ]
        return {str(path.relative_to(self.output_directory)): path.read_text() for path in paths}

    def find_unreviewed(self):
        paths = manifest.find_unreviewed(str(self.output_directory / name) for name in self.read_copies())
        return sorted(os.path.relpath(path, self.output_directory) for path in paths)


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def test_user_changes_are_preserved(workspace):
    workspace.sort_into("cat", "cat", "cat", "cat")
    workspace.move_copy("cat/0.jpg", "fox/renamed.jpg")
    workspace.move_copy("cat/1.jpg", f"{UNSURE_DIRECTORY}/1.jpg")
    (workspace.output_directory / "cat/2.jpg").unlink()
    (workspace.output_directory / "cat/3.jpg").write_text("image 3, rotated")
    expected = workspace.read_copies()
    for _ in range(2):
        assert workspace.sort_into("cat", "dog", "dog", "cat") == SortResult(elsewhere=2, taken_out=2)
        assert workspace.read_copies() == expected


def test_copy_moves_into_and_out_of_unsure_until_the_user_moves_it(workspace):
    workspace.sort_into(UNSURE_DIRECTORY, UNSURE_DIRECTORY, UNSURE_DIRECTORY, "cat")
    workspace.move_copy(f"{UNSURE_DIRECTORY}/0.jpg", "dog/0.jpg")
    assert workspace.sort_into("cat", "cat", UNSURE_DIRECTORY, UNSURE_DIRECTORY).settled == 2
    assert sorted(workspace.read_copies()) == [
        f"{UNSURE_DIRECTORY}/2.jpg",
        f"{UNSURE_DIRECTORY}/3.jpg",
        "cat/1.jpg",
        "dog/0.jpg",
    ]
    workspace.move_copy("cat/1.jpg", f"{UNSURE_DIRECTORY}/1.jpg")
    assert workspace.sort_into("cat", "cat", UNSURE_DIRECTORY, UNSURE_DIRECTORY).settled == 0


def test_new_source_with_a_duplicate_name_adds_one_copy(workspace):
    workspace.sort_into(*["cat"] * 4)
    workspace.paths.insert(0, workspace.write_source("a/0.jpg", "another"))
    assert workspace.sort_into(*["cat"] * 5).copied == 1
    copies = workspace.read_copies()
    assert (copies["cat/0.jpg"], copies["cat/0 (2).jpg"], len(copies)) == ("image 0", "another", 5)


def test_corrections_survive_renaming_the_directory_but_not_deleting_it(workspace):
    workspace.sort_into(*["cat"] * 4)
    workspace.move_copy("cat/0.jpg", "dog/0.jpg")
    workspace.output_directory = workspace.output_directory.rename(workspace.output_directory.with_name("moved"))
    assert workspace.sort_into(*["cat"] * 4) == SortResult(agreeing=3, elsewhere=1)
    assert workspace.sort_into(*["dog"] * 4) == SortResult(settled=3, agreeing=1)
    shutil.rmtree(workspace.output_directory)
    assert workspace.sort_into(*["cat"] * 4).copied == 4


def test_output_directory_may_contain_the_sources(workspace):
    workspace.output_directory = workspace.source_directory.parent
    assert workspace.sort_into(*["cat"] * 4).copied == 4
    assert workspace.sort_into(*["cat"] * 4).copied == 0


def test_temporary_file_of_a_killed_process_is_removed(workspace):
    unfinished_write = files.atomic_write(workspace.output_directory / "dog" / "0.jpg")
    unfinished_write.__enter__().write_text("truncated")
    (workspace.output_directory / "dog" / ".user.partial").write_text("the user's file")
    workspace.sort_into(*["cat"] * 4)
    assert [name for name in workspace.read_copies() if name.startswith("dog")] == ["dog/.user.partial"]


@given(
    st.lists(st.tuples(*[st.sampled_from([*CLASSES, UNSURE_DIRECTORY])] * 5, st.integers(0, 3)), min_size=1, max_size=5)
)
def test_each_image_has_one_copy_and_corrections_persist(tmp_path_factory, rounds):
    workspace = Workspace(tmp_path_factory.mktemp("workspace"))
    corrected_paths = {}
    for *labels, corrected_label, corrected_index in rounds:
        workspace.sort_into(*labels)
        copies = workspace.read_copies()
        assert Counter(copies.values()) == {f"image {index}": 1 for index in range(4)}
        expected_paths = {corrected_paths.get(index, f"{label}/{index}.jpg") for index, label in enumerate(labels)}
        assert copies.keys() == expected_paths
        (current_path,) = (path for path, content in copies.items() if content == f"image {corrected_index}")
        if not current_path.startswith(corrected_label):
            corrected_paths[corrected_index] = f"{corrected_label}/{corrected_index}.jpg"
            workspace.move_copy(current_path, corrected_paths[corrected_index])


@given(
    st.sets(
        st.sampled_from(["a/b", "a_b", "a\\b", "..", ".", "", ".hidden", UNSURE_DIRECTORY, "é" * 200, "é" * 201])
        | st.text(max_size=3)
    )
)
def test_every_class_gets_a_unique_valid_directory_name(classes):
    names = make_directory_names(list(classes))
    assert len({UNSURE_DIRECTORY, *names.values()}) == len(classes) + 1
    assert names.get("a_b", "a_b") == "a_b"
    assert all(name[0] != "." and "/" not in name and len(name.encode()) < 256 for name in names.values())


def test_copies_passed_as_queries_are_not_copied_again(workspace):
    workspace.paths.append(workspace.write_source("a/0.jpg", "another"))
    workspace.paths.append(workspace.write_source("duplicate.jpg", "image 1"))
    assert workspace.sort_into(*["cat"] * 6).copied == 6
    expected = workspace.read_copies()
    workspace.paths = [*(str(workspace.output_directory / name) for name in expected), *workspace.paths]
    assert workspace.sort_into(*["cat"] * 12) == SortResult(agreeing=6)
    assert workspace.read_copies() == expected


def test_untouched_copies_follow_a_renamed_class_and_an_undone_label(workspace):
    workspace.paths.append(workspace.write_source("duplicate.jpg", "image 0"))
    workspace.sort_into(*["cat"] * 5, user_labelled_paths=workspace.paths[:1])
    assert workspace.sort_into(*["lynx"] * 5, classes=["lynx", "dog"]) == SortResult(settled=5)
    assert sorted(os.listdir(workspace.output_directory)) == [manifest.FILE_NAME, "lynx"]
    assert len(workspace.read_copies()) == 5


def test_copy_that_is_a_support_image_never_moves(workspace):
    workspace.sort_into(*["cat"] * 4)
    workspace.sort_into(*["dog"] * 4, support_paths=[str(workspace.output_directory / "cat/2.jpg")])
    assert sorted(workspace.read_copies()) == ["cat/2.jpg", "dog/0.jpg", "dog/1.jpg", "dog/3.jpg"]


def test_renamed_source_is_not_copied_again(workspace):
    workspace.sort_into(*["cat"] * 4)
    new_path = str(workspace.source_directory / "new.jpg")
    os.rename(workspace.paths[0], new_path)
    workspace.paths[0] = new_path
    assert workspace.sort_into(*["cat"] * 4) == SortResult(agreeing=4)


def test_failures_are_reported_and_other_images_are_copied(workspace):
    os.remove(workspace.paths[0])
    workspace.output_directory.mkdir()
    (workspace.output_directory / "dog").write_text("a file")
    result = workspace.sort_into("cat", "dog", "cat", "cat")
    assert sorted(workspace.read_copies()) == ["cat/2.jpg", "cat/3.jpg", "dog"]
    assert (len(result.unreadable), len(result.unwritable)) == (1, 1)
    message = result.format_summary("sorted")
    assert f"{workspace.paths[0]} (No such file" in message and workspace.paths[1] in message
    (workspace.output_directory / "dog").unlink()
    assert workspace.sort_into("cat", "dog", "cat", "cat").copied == 1


@pytest.mark.parametrize("name", ["a" * 251 + ".jpg", "é" * 125 + ".jpg"])
def test_duplicate_names_at_the_length_limit_are_numbered(workspace, name):
    workspace.paths = [workspace.write_source(f"{index}/{name}", f"image {index}") for index in range(11)]
    assert workspace.sort_into(*["cat"] * 11) == SortResult(copied=11)
    assert workspace.sort_into(*["dog"] * 11) == SortResult(settled=11)
    copies = workspace.read_copies()
    assert len(copies) == 11 and all(path.endswith(".jpg") for path in copies)


def test_manifest_lists_the_sources_of_each_copy(workspace):
    contents = {"a/IMG.JPG": "x", "b/IMG.JPG": "y", "c/IMG.JPG": "x"}
    workspace.paths = [workspace.write_source(name, content) for name, content in contents.items()]
    workspace.sort_into(*["cat"] * 3)
    workspace.move_copy("cat/IMG (2).JPG", "dog/renamed.jpg")
    workspace.sort_into(*["cat"] * 3)
    records = map(json.loads, (workspace.output_directory / manifest.FILE_NAME).read_text().splitlines())
    expected = {"cat/IMG.JPG": workspace.paths[::2], "dog/renamed.jpg": workspace.paths[1:2]}
    assert {record["copy"]: record["sources"] for record in records} == expected


def test_predictions_are_unreviewed_until_the_user_corrects_one(workspace):
    workspace.sort_into("cat", "cat", "dog", UNSURE_DIRECTORY, user_labelled_paths=workspace.paths[:1])
    shutil.rmtree(workspace.output_directory / UNSURE_DIRECTORY)
    assert workspace.find_unreviewed() == ["cat/1.jpg", "dog/2.jpg"]
    workspace.move_copy("cat/1.jpg", "dog/1.jpg")
    assert workspace.find_unreviewed() == []
    workspace.paths.append(workspace.write_source("4.jpg", "image 4"))
    workspace.sort_into("dog", "cat", "dog", "cat", "cat")
    assert workspace.find_unreviewed() == ["cat/4.jpg", "dog/0.jpg"]


def test_cached_ledger_of_version_0_1_is_migrated(workspace):
    output_directory = workspace.output_directory
    records = [
        [files.hash_file(path), 0, str(output_directory / f"cat/{index}.jpg")]
        for index, path in enumerate(workspace.paths)
    ]
    shutil.copytree(workspace.source_directory, output_directory / "cat")
    ledger_path = files.get_cache_directory() / "sorted" / f"{files.hash_values(str(output_directory))}.jsonl"
    files.write_bytes(ledger_path, "\n".join(map(json.dumps, records)).encode())
    assert len(workspace.find_unreviewed()) == 4
    workspace.move_copy("cat/0.jpg", "fox/0.jpg")
    (output_directory / "cat/1.jpg").unlink()
    expected = SortResult(settled=1, agreeing=1, elsewhere=1, taken_out=1)
    assert workspace.sort_into("dog", "dog", "dog", "cat") == expected


def test_ledger_predictions_before_the_last_correction_are_accepted():
    ledger = [["a", 0, "C:\\out\\cat\\a.jpg"], ["b", 0, "C:\\out\\cat\\b.jpg"], ["a", 0, None]]
    ledger.append(["c", 0, "C:\\out\\dog\\c.jpg"])
    records = migrations.upgrade_copy_ledger(ledger, "C:\\out", "\\")
    expected = [(None, "manual"), ("cat/b.jpg", "accepted"), ("dog/c.jpg", "predicted")]
    assert [(record["copy"], record["state"]) for record in records] == expected


def test_windows_device_names_are_not_directory_names(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        names = make_directory_names(["CON", "nul.txt", "Com1", "console", "_CON"])
    assert names == {"CON": "_CON (2)", "nul.txt": "_nul.txt", "Com1": "_Com1", "console": "console", "_CON": "_CON"}


def test_copy_keeps_the_modification_time_but_not_the_file_flags(workspace, monkeypatch):
    copystat_calls = []
    monkeypatch.setattr(shutil, "copystat", lambda *arguments: copystat_calls.append(arguments))
    os.utime(workspace.paths[0], (1e9, 1e9))
    os.chmod(workspace.paths[0], 0o444)
    files.copy_file(workspace.paths[0], workspace.output_directory / "0.jpg")
    status = (workspace.output_directory / "0.jpg").stat()
    assert (status.st_mtime, status.st_mode & 0o777, copystat_calls) == (1e9, 0o644, [])
