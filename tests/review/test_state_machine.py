"""A model-based test of a review session: the page, the support directory, the CSV and the sorted copies agree."""

import copy
import csv
import dataclasses
import io
import os
import shutil
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from review_helpers import get_cards, get_idle_state, label_images, open_session, redo_last, undo_last
from samples import make_distinct_images, write_class_images

from fsljax import UserError, files
from fsljax.datasets.names import NONE_DIRECTORY, UNSURE_DIRECTORY
from fsljax.review import exports

CLASS_NAMES = st.sampled_from(["ant", "bee", "cow", "é <b>"])
INDICES = st.integers(0, 50)


@dataclasses.dataclass
class Labelling:
    """The reference model."""

    class_names: set[str]
    labels: dict[str, str]  # by content hash

    def reassign_class(self, name, target_name):
        """Removes the class `name`, and moves its examples to `target_name`, or drops them if that is None."""
        relabelled = {key: target_name if label == name else label for key, label in self.labels.items()}
        self.labels = {key: label for key, label in relabelled.items() if label}
        self.class_names = (self.class_names | {target_name}) - {name, None}


def select_item(items, index):
    return sorted(items)[index % len(items)]


def hash_images(directory, pattern="**/*.png"):
    return {path: files.hash_file(path) for path in directory.glob(pattern)}


class ReviewMachine(RuleBasedStateMachine):
    def __init__(self, root):
        super().__init__()
        self.root = root
        self.support = root / "examples"
        self.image_count = 0
        for _ in range(6):
            self.write_image(root / "photos")
        for name in ("ant", "bee"):
            self.write_image(self.support / name)
        self.expected = self.read_support_directory()
        self.expected_copies = {}  # the directory of each content hash
        self.required_hashes = set(hash_images(root).values())  # of the images that must exist somewhere
        self.shortcuts = {}
        self.start_session()

    def teardown(self):
        self.session.close()

    def start_session(self):
        self.session = open_session(self.root)
        # None stands for a state that external changes have made unpredictable.
        self.undo_states = []
        self.redo_states = []

    def write_image(self, directory, name=None):
        image = make_distinct_images(50 + self.image_count % 3, self.image_count + 1)[-1:]
        write_class_images(directory, image, name or f"image{self.image_count}.png")
        self.image_count += 1

    def read_support_directory(self):
        labels = {key: path.parent.name for path, key in hash_images(self.support, "[!.]*/*.png").items()}
        return Labelling({path.name for path in self.support.glob("[!._]*")}, labels)

    def list_queries(self):
        return list(self.root.glob("photos/*.png"))

    def record_edit(self, previous):
        if len(self.session.history.undo_stack) > len(self.undo_states):
            self.undo_states.append(previous)
            self.redo_states.clear()
        else:
            assert self.expected == previous

    def record_external_change(self):
        self.expected = self.read_support_directory()
        self.required_hashes = set(hash_images(self.root).values()) - self.expected_copies.keys()
        self.required_hashes |= set(hash_images(self.support).values())
        self.undo_states = [None] * len(self.undo_states)
        self.redo_states = [None] * len(self.redo_states)
        self.session.refresh()

    def traverse_history(self, run_command, source_states, target_states, target_stack):
        previous, restored = self.expected, source_states.pop()
        run_command(self.session)
        self.expected = restored or self.read_support_directory()
        if len(target_stack) > len(target_states):
            target_states.append(previous if restored else None)

    @rule(indices=st.lists(INDICES, min_size=1, max_size=3), label=CLASS_NAMES | st.just(NONE_DIRECTORY))
    def label_queries(self, indices, label):
        previous = copy.deepcopy(self.expected)
        paths = [select_item(self.list_queries(), index) for index in indices]
        label_images(self.session, {path.name: label for path in paths})
        self.expected.labels |= {files.hash_file(path): label for path in paths}
        self.expected.class_names |= {label} - {NONE_DIRECTORY}
        self.record_edit(previous)

    @rule(name=CLASS_NAMES)
    def add_class(self, name):
        previous = copy.deepcopy(self.expected)
        if name in previous.class_names:
            with pytest.raises(UserError, match="already"):
                self.session.add_class(name)
        else:
            self.session.add_class(name)
            self.expected.class_names.add(name)
        self.record_edit(previous)

    @precondition(lambda self: self.expected.class_names)
    @rule(index=INDICES, target_name=CLASS_NAMES)
    def rename_or_merge_class(self, index, target_name):
        previous = copy.deepcopy(self.expected)
        name = select_item(previous.class_names, index)
        if name == target_name:
            self.session.rename_class(name, name)
        elif target_name in previous.class_names:
            self.session.merge_class(name, target_name)
            self.expected.reassign_class(name, target_name)
        else:
            self.session.rename_class(name, target_name)
            self.expected.reassign_class(name, target_name)
            self.shortcuts[target_name] = self.shortcuts[name]
        self.record_edit(previous)

    @precondition(lambda self: len(self.expected.class_names) > 2)
    @rule(index=INDICES)
    def delete_class(self, index):
        previous = copy.deepcopy(self.expected)
        name = select_item(previous.class_names, index)
        self.session.delete_class(name)
        self.expected.reassign_class(name, None)
        self.record_edit(previous)

    @precondition(lambda self: self.undo_states)
    @rule(redo=st.booleans())
    def undo(self, redo):
        self.traverse_history(undo_last, self.undo_states, self.redo_states, self.session.history.redo_stack)
        if redo and self.redo_states:
            self.check_consistency()
            self.redo()

    @precondition(lambda self: self.redo_states)
    @rule()
    def redo(self):
        self.traverse_history(redo_last, self.redo_states, self.undo_states, self.session.history.undo_stack)

    @precondition(lambda self: self.is_fitted())
    @rule()
    def copy_images(self):
        exports.copy_images(self.session)
        for row in self.read_csv():
            self.expected_copies[files.hash_file(row["path"])] = (
                UNSURE_DIRECTORY if row["unsure"] == "True" else row["label"]
            )

    @rule()
    def restart(self):
        self.session.close()
        self.start_session()

    @rule(change=st.sampled_from(["add", "edit", "delete"]), index=INDICES)
    def change_query_externally(self, change, index):
        path = select_item(self.list_queries(), index)
        if change == "delete" and len(self.list_queries()) > 1:
            path.unlink()
        else:
            self.write_image(path.parent, path.name if change == "edit" else None)
        self.record_external_change()

    @rule(change=st.sampled_from(["add", "edit", "delete", "move"]), index=INDICES, name=CLASS_NAMES)
    def change_example_externally(self, change, index, name):
        paths = list(self.support.glob("[!.]*/*.png"))
        if change == "add" or not paths:
            self.write_image(self.support / name)
        else:
            path = select_item(paths, index)
            if change == "edit":
                self.write_image(path.parent, path.name)
            elif change == "delete":
                path.unlink()
            else:
                path.rename(files.UniquePathAllocator()(self.support / name / path.name))
        self.record_external_change()

    @precondition(lambda self: self.expected.class_names)
    @rule(index=INDICES, name=CLASS_NAMES)
    def change_class_externally(self, index, name):
        directory = self.support / select_item(self.expected.class_names, index)
        if name in self.expected.class_names:
            shutil.rmtree(directory)
        else:
            directory.rename(self.support / name)
        self.record_external_change()

    def is_fitted(self):
        return len(set(self.expected.labels.values()) - {NONE_DIRECTORY}) >= 2

    def read_csv(self):
        return list(csv.DictReader(io.StringIO(exports.export_csv(self.session).decode())))

    @invariant()
    def check_consistency(self):
        state = get_idle_state(self.session)
        cards = get_cards(state)
        all_ids = [card_id for group in state["groups"] for card_id in group["ids"]]
        assert sorted(all_ids) == sorted(state["cards"]["id"])
        assert not state["problems"]
        assert self.read_support_directory() == self.expected
        assert self.required_hashes <= set(hash_images(self.root).values())

        shortcuts = {entry["name"]: entry["shortcut"] for entry in state["classes"]}
        assert shortcuts.keys() == self.expected.class_names
        assert all(self.shortcuts.get(name, key) == key for name, key in shortcuts.items())
        self.shortcuts = shortcuts

        queries = hash_images(self.root / "photos")
        for path, content_hash in queries.items():
            assert cards[path.name]["label"] == self.expected.labels.get(content_hash)
        assert state["imageCount"] == len(queries)

        copies = hash_images(self.root / "sorted")
        assert len(copies) == len(self.expected_copies)
        assert {key: path.parent.name for path, key in copies.items()} == self.expected_copies

        assert state["isFitted"] == self.is_fitted()
        if self.is_fitted():
            self.check_csv(cards, queries)

    def check_csv(self, cards, queries):
        rows = self.read_csv()
        assert {Path(row["path"]) for row in rows} == queries.keys()
        for row in rows:
            card = cards[os.path.basename(row["path"])]
            assert row["label"] == (card["label"] or card["predicted"])
            assert 100 * float(row["probability"]) == pytest.approx(100 if card["label"] else card["percent"], abs=0.51)
            assert (row["unsure"] == "True") == bool(card["badge"] and not card["label"])


@pytest.mark.slow
def test_page_support_directory_csv_and_copies_agree(tmp_path_factory):
    settings = hypothesis.settings(max_examples=20, stateful_step_count=30)
    run_state_machine_as_test(lambda: ReviewMachine(tmp_path_factory.mktemp("review")), settings=settings)
