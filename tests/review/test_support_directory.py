"""Reading and editing a support directory."""

import errno
import shutil
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st
from review_helpers import list_examples, open_support, read_user_files
from samples import make_pattern_images, write_class_images

from fsljax import UserError, files
from fsljax.datasets.listing import ReadOptions
from fsljax.datasets.names import NONE_DIRECTORY
from fsljax.outputs.sorting import copy_into_directories
from fsljax.review import support_editor
from fsljax.review.support_directory import SupportDirectory, get_labels_by_hash
from fsljax.review.support_editor import Assignment, SupportEditor

CLASS_NAMES = st.sampled_from(["cat", "dog", "Dog", "é <b>"])
EDITS = st.one_of(
    st.tuples(st.just("assign_labels"), st.lists(st.integers(0, 3), min_size=1), CLASS_NAMES | st.just(NONE_DIRECTORY)),
    st.tuples(st.sampled_from(["add_class", "delete_class"]), CLASS_NAMES),
    st.tuples(st.sampled_from(["rename_class", "merge_class"]), CLASS_NAMES, CLASS_NAMES),
)


def write_queries(root):
    """Two pairs of the queries have the same file name, and the first query is also an example."""
    write_class_images(root / "photos/a", make_pattern_images(0, 2))
    write_class_images(root / "photos/b", make_pattern_images(1, 2))
    write_class_images(root / "examples/cat", make_pattern_images(0, 1))
    return sorted(map(str, root.glob("photos/*/*")))


def make_assignments(paths, label):
    return [Assignment(path, files.hash_file(path), label) for path in paths]


@pytest.fixture
def queries(tmp_path):
    return write_queries(tmp_path)


@pytest.fixture
def support(tmp_path, queries):
    return open_support(tmp_path)


@pytest.fixture
def editor(support):
    return SupportEditor(support)


@hypothesis.given(st.lists(EDITS, max_size=8))
def test_every_edit_is_on_disk_and_can_be_undone_and_redone(tmp_path_factory, edits):
    root = tmp_path_factory.mktemp("support")
    queries = write_queries(root)
    support = open_support(root)
    editor = SupportEditor(support)
    initial_files = read_user_files(root)
    for method, *arguments in edits:
        if method == "assign_labels":
            indices, label = arguments
            arguments = [make_assignments([queries[index] for index in indices], label)]
        try:
            getattr(editor, method)(*arguments)
        except UserError as error:
            assert any(text in str(error) for text in ("already", "no class", "another class"))
        reopened = open_support(root)
        assert (support.examples, support.class_names) == (reopened.examples, reopened.class_names)
        assert support.settings.shortcuts == reopened.settings.shortcuts
        assert len(get_labels_by_hash(support.examples)) == len(support.examples)
    final_files = read_user_files(root)
    while editor.history.undo_stack:
        editor.undo()
    assert read_user_files(root) == initial_files
    assert open_support(root).class_names == ["cat"]
    while editor.history.redo_stack:
        editor.redo()
    assert read_user_files(root) == final_files


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        *((name, "slash") for name in ("../out", "a/b", "a\\b", "/tmp")),
        *((name, "dot") for name in ("..", ".hidden")),
        *((name, "blank") for name in ("", " ", "\u00a0", "\u200c")),
        *((name, "control characters") for name in ("a\0", "a\nb")),
        *((name, "reserved") for name in ("_unsure", "@eaDir")),
        ("x" * 300, "too long"),
        ("CAT", "already"),
    ],
)
def test_invalid_class_name_is_refused_with_its_rule(tmp_path, queries, editor, name, expected_message):
    editor.add_class("dog")
    expected_paths = sorted(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=expected_message):
        editor.assign_labels(make_assignments([queries[1]], name))
    with pytest.raises(UserError, match=expected_message):
        editor.rename_class("dog", name)
    assert sorted(tmp_path.rglob("*")) == expected_paths


@pytest.mark.parametrize("name", ["گل\u200cها", "n°\u00a05", "Unsure"])
def test_valid_class_name_is_accepted(tmp_path, queries, editor, name):
    editor.assign_labels(make_assignments([queries[1]], name))
    assert name in open_support(tmp_path).class_names


def test_shortcuts_survive_edits_and_restarts(tmp_path, editor):
    editor.add_class("ant")
    editor.add_class("bee")
    editor.rename_class("cat", "zebra")
    editor.delete_class("ant")
    assert open_support(tmp_path).settings.shortcuts == {"zebra": "1", "bee": "3"}
    editor.undo()
    assert open_support(tmp_path).settings.shortcuts == {"zebra": "1", "ant": "2", "bee": "3"}


def test_undo_keeps_an_edited_copy(tmp_path, queries, editor):
    editor.assign_labels(make_assignments([queries[1]], "cat"))
    (tmp_path / "examples/cat/1.png").write_bytes(b"edited")
    assert "left as they are" in editor.undo()
    assert (tmp_path / "examples/cat/1.png").read_bytes() == b"edited"


def test_undo_keeps_the_copy_of_a_deleted_original(tmp_path, queries, support, editor):
    original = Path(queries[1])
    expected_bytes = original.read_bytes()
    editor.assign_labels(make_assignments([str(original)], "dog"))
    original.unlink()
    assert str(support.state_directory / "removed") in editor.undo()
    assert (support.state_directory / "removed/1.png").read_bytes() == expected_bytes
    editor.redo()
    assert (tmp_path / "examples/dog/1.png").read_bytes() == expected_bytes


def test_undo_frees_a_class_name_despite_hidden_files(tmp_path, queries, support, editor):
    editor.assign_labels(make_assignments([queries[1]], "dog"))
    (tmp_path / "examples/dog/.DS_Store").write_text("")
    editor.undo()
    assert support.class_names == open_support(tmp_path).class_names == ["cat"]
    editor.add_class("dog")


def test_undo_does_not_recreate_an_externally_renamed_class(tmp_path, queries, support, editor):
    editor.assign_labels(make_assignments([queries[0]], "dog"))
    (tmp_path / "examples/cat").rename(tmp_path / "examples/feline")
    support.refresh()
    editor.undo()
    assert support.class_names == ["dog", "feline"]


def test_failed_undo_is_rolled_back_and_can_be_retried(tmp_path, queries, support, editor, monkeypatch):
    def fail_rmdir(path):
        raise OSError(errno.EROFS, "Read-only file system")

    editor.assign_labels(make_assignments(queries, "dog"))
    expected_files = read_user_files(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rmdir", fail_rmdir)
        with pytest.raises(OSError, match="Read-only"):
            editor.undo()
    assert read_user_files(tmp_path) == expected_files
    assert support.examples == open_support(tmp_path).examples
    editor.undo()
    assert list_examples(tmp_path) == ["cat/0.png"]


def test_merging_and_deleting_lose_no_file(tmp_path, editor):
    write_class_images(tmp_path / "examples/dog", make_pattern_images(5, 1))
    (tmp_path / "examples/dog/notes.txt").write_text("notes")
    editor = SupportEditor(open_support(tmp_path))
    expected_contents = set(read_user_files(tmp_path).values())
    editor.merge_class("dog", "cat")
    assert list_examples(tmp_path) == ["cat/0 (2).png", "cat/0.png"]
    editor.delete_class("cat")
    assert not open_support(tmp_path).class_names
    assert expected_contents <= {path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_class_that_contains_the_queries_cannot_be_moved(tmp_path, queries):
    query_directory = shutil.move(tmp_path / "photos", tmp_path / "examples/cat")
    editor = SupportEditor(open_support(tmp_path, [query_directory]))
    with pytest.raises(UserError, match="photos being sorted"):
        editor.delete_class("cat")


def test_example_count_is_limited(queries, editor, monkeypatch):
    monkeypatch.setattr(support_editor, "MAX_IMAGE_COUNT", 3)
    with pytest.raises(UserError, match="At most 3"):
        editor.assign_labels(make_assignments(queries, "cat"))


def test_layout_that_predict_reads_differently_is_refused(tmp_path):
    for label, path in enumerate(("north/fox", "north/owl", "south/fox", "south/owl")):
        write_class_images(tmp_path / "examples" / path, make_pattern_images(label, 1))
    arguments = str(tmp_path / "examples"), [], str(tmp_path / "out")
    for class_depth in (0, -1):
        with pytest.raises(UserError, match="--class-depth=1"):
            SupportDirectory(*arguments, ReadOptions(class_depth=class_depth))
    assert SupportDirectory(*arguments, ReadOptions(class_depth=1)).class_names == ["north", "south"]


def test_directory_with_a_label_list_is_refused(tmp_path):
    write_class_images(tmp_path, make_pattern_images(0, 2))
    (tmp_path / "labels.csv").write_text("file,label\n0.png,fox\n1.png,owl\n")
    with pytest.raises(UserError, match="has the label 'fox'"):
        SupportDirectory(str(tmp_path), [], str(tmp_path / "out"))


def test_predicted_labels_are_not_examples(tmp_path, queries):
    with pytest.raises(UserError, match="--copy-to"):
        SupportDirectory(str(tmp_path / "new"), [], str(tmp_path / "new"))
    copy_into_directories(tmp_path / "sorted", {queries[0]: "cat", queries[1]: "dog"}, ["cat", "dog"])
    arguments = str(tmp_path / "sorted"), [], str(tmp_path / "out")
    with pytest.raises(UserError, match="unreviewed"):
        SupportDirectory(*arguments)
    assert len(SupportDirectory(*arguments, reviewed=True).examples) == 2
    for label, name in enumerate(("cat", "dog"), 7):
        write_class_images(tmp_path / "sorted" / name, make_pattern_images(label, 1), "added.png")
    assert {Path(path).name for path in SupportDirectory(*arguments).examples} == {"added.png"}
