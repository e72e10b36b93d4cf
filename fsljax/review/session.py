"""The state of one review, and the commands that change it. All methods are thread-safe."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fsljax.datasets.names import NONE_DIRECTORY
from fsljax.datasets.tasks import MAX_IMAGE_COUNT
from fsljax.errors import UserError
from fsljax.prediction.predictor import get_declared_classes
from fsljax.review import analysis, messages
from fsljax.review.class_names import validate_class_name
from fsljax.review.file_signature import read_signature
from fsljax.review.fitting import ClassifierOptions
from fsljax.review.history import Transaction
from fsljax.review.image_collection import ChangeCounts, ImageCollection
from fsljax.review.pipeline import Pipeline
from fsljax.review.support_directory import Example, SupportDirectory, SupportListing, get_labels_by_hash
from fsljax.review.support_editor import Assignment, SupportEditor

# How long after its start an edit waits for the new predictions. If they take longer, the page polls for them.
_PREDICTION_TIMEOUT_SECONDS = 0.1
# Predictions for a class that no longer exists cannot be shown, so such an edit waits longer.
_CLASS_REMOVAL_TIMEOUT_SECONDS = 2.0


class StaleRequestError(UserError):
    """The request was based on a state that another tab or an external change has superseded."""


class LabelRequest(NamedTuple):
    image_id: str  # a query's id, or an example's content hash
    label: str  # a class name, or NONE
    previous_label: str | None  # the label that the client displays


class Notice(NamedTuple):
    id: int
    text: str


class ReviewSession:
    """Applies edits to the support directory, and follows external changes to it and to the query images.

    Args:
        support: The examples.
        query_paths: The query files and directories.
        options: The model and classifier.

    Raises:
        UserError: If there are no queries, or too many for a transductive classifier.
    """

    def __init__(self, support: SupportDirectory, query_paths: Sequence[str], options: ClassifierOptions) -> None:
        self.condition = threading.Condition()
        self.support = support
        self.collection = ImageCollection(query_paths, [str(support.root), str(support.output_directory)])
        self.collection.apply_listing(self.collection.scan(support.examples))
        self._check_image_count(options)
        self.saved_classes = list(map(str, options.saved_predictor.classes)) if options.saved_predictor else []
        if initial_classes := self.saved_classes or get_declared_classes(options.model):
            self._create_classes(initial_classes)
            support.refresh()
        self.notice: Notice | None = None  # describes the last external change
        self._editor = SupportEditor(support)
        self.history = self._editor.history
        self._refresh_lock = threading.Lock()
        self.pipeline = Pipeline(support, self.collection, options, self.history, self.condition, self.refresh)
        with self.condition:
            self.pipeline.invalidate_examples()

    def close(self) -> None:
        self.pipeline.close()

    def wait_until_idle(self, timeout: float) -> bool:
        """Returns whether the background work finished within `timeout` seconds."""
        with self.condition:
            return self.condition.wait_for(lambda: not self.pipeline.is_busy, timeout)

    def assign_labels(self, requests: Sequence[LabelRequest], create_class: bool = False) -> str:
        """Labels images, as one transaction.

        Args:
            requests: The images and their labels.
            create_class: Whether an unknown label is a new class. Otherwise it is one that has since been removed.

        Returns:
            An acknowledgement for the page, as every edit does.

        Raises:
            StaleRequestError: If an image, its label or a class is not as the client last saw it.
        """
        if not requests:
            raise UserError("Choose a photo first.")
        with self._edit_support():
            labels = get_labels_by_hash(self.support.examples)
            assignments = [self._resolve_request(request, labels, create_class) for request in requests]
            diagnostics = self.pipeline.diagnostics
            suspected_hashes = diagnostics.suspected_errors.keys() if diagnostics else set()
            verified_hashes = suspected_hashes & {assignment.content_hash for assignment in assignments}
            return self._editor.assign_labels(assignments, verified_hashes - self.support.settings.verified_hashes)

    def add_class(self, name: str) -> str:
        with self._edit_support():
            return self._editor.add_class(name)

    def rename_class(self, name: str, new_name: str) -> str:
        self._prepare_class_edit(name)
        with self._edit_support():
            return self._editor.rename_class(name, new_name)

    def merge_class(self, name: str, target_name: str) -> str:
        self._prepare_class_edit(name)
        with self._edit_support():
            return self._editor.merge_class(name, target_name)

    def delete_class(self, name: str) -> str:
        self._prepare_class_edit(name)
        with self._edit_support():
            return self._editor.delete_class(name)

    def undo(self, transaction_id: int | None) -> str:
        """`transaction_id` is the top of the undo stack, as the client last saw it."""
        with self._edit_support():
            _check_transaction_id(self.history.undo_stack, transaction_id)
            return self._editor.undo()

    def redo(self, transaction_id: int | None) -> str:
        """`transaction_id` is the top of the redo stack, as the client last saw it."""
        with self._edit_support():
            _check_transaction_id(self.history.redo_stack, transaction_id)
            return self._editor.redo()

    def start_finetuning(self) -> str:
        with self.condition:
            self.pipeline.start_finetuning()
        return "Fine-tuning has started. You can keep labelling."

    def cancel_finetuning(self) -> str:
        with self.condition:
            self.pipeline.cancel_finetuning()
        return "Fine-tuning will stop in a moment."

    def find_image_path(self, image_id: str) -> str | None:
        """`image_id` is a query's id, or an example's content hash."""
        with self.condition:
            image = self.collection.images.get(image_id)
            return image.path if image else self.support.find_example_path(image_id)

    def find_nearest_examples(self, image_id: str, count: int) -> dict[str, str]:
        """Returns the labels of the most similar examples by content hash, the nearest first."""
        with self.condition:
            image = self.collection.images.get(image_id)
            labels = get_labels_by_hash(self.support.examples)
            store = self.pipeline.store
        candidates = [content_hash for content_hash, label in labels.items() if label != NONE_DIRECTORY]
        query = image.content_hash if image else image_id
        nearest = analysis.find_nearest(query, candidates, count, store, self.pipeline.resolved.classifier.pool)
        return {content_hash: labels[content_hash] for content_hash in nearest}

    def is_index_current(self, path: str) -> bool:
        """Returns whether a file system event on `path` needs no `refresh`, as when this session caused it."""
        if Path(path).is_relative_to(self.support.output_directory):
            return True
        with self.condition:
            return Path(path).is_relative_to(self.support.root) and self.support.is_index_current(path)

    def refresh(self) -> None:
        """Rescans the support directory and the queries. The caller must not hold `condition`."""
        with self._refresh_lock:
            with self.condition:
                self._create_classes(self.saved_classes)
                revision, known_examples = self.pipeline.revision, dict(self.support.examples)
            # Scanning is slow, so it runs without the lock. A concurrent edit makes it fail or return stale results.
            listing = None
            with contextlib.suppress(FileNotFoundError):
                listing = self.support.scan(known_examples)
            with self.condition:
                if listing is None or revision != self.pipeline.revision:
                    listing = self.support.scan(self.support.examples)
                changes = self._apply_support_listing(listing)
                example_paths = list(self.support.examples)
            signatures = self.collection.scan(example_paths)
            with self.condition:
                counts = self.collection.apply_listing(signatures)
                if any(counts):
                    self.pipeline.invalidate_queries()
                changes += messages.format_changes("photo", counts)
                if changes:
                    self.pipeline.increment_version()
                    self.notice = Notice(self.pipeline.version, messages.format_disk_notice(changes))

    def _apply_support_listing(self, listing: SupportListing) -> list[str]:
        """Returns descriptions of the differences from the index."""
        old_classes, new_classes = self.support.class_directories.keys(), listing.class_directories.keys()
        changes = [f"class “{name}” added" for name in sorted(new_classes - old_classes)]
        changes += [f"class “{name}” removed" for name in sorted(old_classes - new_classes)]
        changes += messages.format_changes("example", _count_changes(self.support.examples, listing.examples))
        self.support.apply_listing(listing)
        if changes:
            self.pipeline.invalidate_examples()
        return changes

    @contextlib.contextmanager
    def _edit_support(self) -> Iterator[None]:
        """Holds the lock during an edit, and then waits briefly for the predictions to follow it."""
        start_time = time.monotonic()
        try:
            with self.condition:
                previous_classes = {example.label for example in self.support.examples.values()} - {NONE_DIRECTORY}
                try:
                    yield
                finally:
                    self.pipeline.invalidate_examples()
                revision = self.pipeline.revision
                is_class_removed = not previous_classes <= self.support.class_directories.keys()
                timeout = _CLASS_REMOVAL_TIMEOUT_SECONDS if is_class_removed else _PREDICTION_TIMEOUT_SECONDS
                remaining_seconds = start_time + timeout - time.monotonic()
                self.condition.wait_for(lambda: self.pipeline.predicted_revision >= revision, remaining_seconds)
        except (StaleRequestError, OSError):
            with contextlib.suppress(OSError):  # report the original error
                self.refresh()
            raise

    def _resolve_request(self, request: LabelRequest, labels: Mapping[str, str], create_class: bool) -> Assignment:
        image = self.collection.images.get(request.image_id)
        if image:
            path, content_hash = image.path, image.content_hash
            is_current = read_signature(path) == image.signature
        else:
            path, content_hash = self.support.find_example_path(request.image_id) or "", request.image_id
            is_current = bool(path) and self.support.is_index_current(path)
        if not is_current:
            raise StaleRequestError("Nothing was labelled, because a photo has been changed or deleted meanwhile.")
        if not content_hash:
            raise UserError("That photo has not been read yet, or cannot be read.")
        if labels.get(content_hash) != request.previous_label:
            raise StaleRequestError(
                "Nothing was labelled, because a label was changed meanwhile, in another tab or in the folders."
            )
        if request.label in self.support.class_directories:
            class_exists = self.support.get_directory(request.label).is_dir()
        else:
            class_exists = create_class or request.label == NONE_DIRECTORY
        if not class_exists:
            raise StaleRequestError(f"Nothing was labelled, because there is no longer a class “{request.label}”.")
        return Assignment(path, content_hash, request.label)

    def _prepare_class_edit(self, name: str) -> None:
        """Rescans, since the edit must cover every file in the class directory."""
        if name in self.saved_classes:
            raise UserError(f"“{name}” belongs to the saved classifier, so it cannot be renamed, merged or deleted.")
        self.refresh()

    def _create_classes(self, names: Sequence[str]) -> None:
        for name in names:
            directory = self.support.get_directory(name)
            if name in self.support.class_directories:
                directory.mkdir(parents=True, exist_ok=True)
                continue
            try:
                if validate_class_name(name, self.support.class_directories) != name:
                    raise UserError("It has surrounding whitespace, or is not in Unicode normal form C.")
            except UserError as error:
                raise UserError(f"Cannot create a directory for the class {name!r}. {error}") from error
            directory.mkdir(parents=True, exist_ok=True)

    def _check_image_count(self, options: ClassifierOptions) -> None:
        if not self.collection.images:
            raise UserError("Every image is already in --support. Give a directory of other images to label.")
        image_count = len(self.collection.images) + len(self.support.examples)
        if options.resolve_classifier().classifier.transductive and image_count > MAX_IMAGE_COUNT:
            raise UserError(
                f"--classifier={options.classifier} is transductive and takes at most {MAX_IMAGE_COUNT:,} images, but "
                f"the queries and the support set have {image_count:,}. Use an inductive classifier, such as tuned."
            )


def _check_transaction_id(stack: Sequence[Transaction], transaction_id: int | None) -> None:
    if stack and stack[-1].id != transaction_id:
        raise StaleRequestError(f"Nothing was changed, because there is a newer step: {stack[-1].description}.")


def _count_changes(old: Mapping[str, Example], new: Mapping[str, Example]) -> ChangeCounts:
    modified_count = sum(old[path].content_hash != new[path].content_hash for path in old.keys() & new.keys())
    return ChangeCounts(len(new.keys() - old.keys()), len(old.keys() - new.keys()), modified_count)
