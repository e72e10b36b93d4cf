"""Serialising a review session as the JSON state that the page renders."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fsljax.datasets.names import check_spelling
from fsljax.errors import UserError
from fsljax.review import messages
from fsljax.review.analysis import Diagnostics, RankedPrediction
from fsljax.review.groups import Card, Group, Placement, build_groups
from fsljax.review.history import Transaction
from fsljax.review.image_collection import QueryImage
from fsljax.review.pipeline import Pipeline
from fsljax.review.session import ReviewSession
from fsljax.review.support_directory import Example, get_labels_by_hash

_UNSURE_BADGES = {"": "", "stranger": "Like no class", "tie": "Near tie"}


def build_state(session: ReviewSession) -> dict[str, Any]:
    """Returns all that the page shows. `cards` has one array for each field of `Card`, which keeps the JSON small."""
    pipeline = session.pipeline
    with session.condition:
        images = list(session.collection.images.values())
        examples = dict(session.support.examples)
        class_names = session.support.class_names
        verified_hashes = session.support.settings.verified_hashes
        predictions, diagnostics, suggestions = pipeline.predictions, pipeline.diagnostics, pipeline.suggestions
        state = _describe_status(session)

    labels = get_labels_by_hash(examples)
    cards = _build_query_cards(images, labels, predictions, set(class_names))
    state["labelledCount"] = sum(card.label is not None for card in cards.values())
    state["unlabelledCount"] = sum(card.label is None and not card.error for card in cards.values())
    state["advice"] = _format_advice(diagnostics, state["unlabelledCount"], state["labelledCount"])

    builder = _PlacementBuilder(cards, images, examples, labels)
    builder.place_suggestions(suggestions)
    if diagnostics:
        builder.place_suspected_errors(diagnostics.suspected_errors, verified_hashes, class_names)
        builder.place_duplicates(diagnostics.duplicate_groups)
    label_counts = Counter(example.label for example in examples.values())
    example_counts = {name: label_counts[name] for name in class_names}
    groups = build_groups(list(cards.values()), builder.placements, example_counts, state["isFitted"])
    state["groups"] = [_describe_group(group) for group in groups]
    columns = zip(*cards.values(), strict=True) if cards else [()] * len(Card._fields)
    state["cards"] = dict(zip(Card._fields, columns, strict=True))
    return state


def _describe_status(session: ReviewSession) -> dict[str, Any]:
    pipeline, support = session.pipeline, session.support
    job = pipeline.finetuning_job
    return {
        "version": pipeline.version,
        "isBusy": pipeline.is_busy,
        "isFitted": pipeline.fit is not None,
        "isSortCurrent": pipeline.predicted_revision == pipeline.revision,
        "classes": [
            {"name": name, "shortcut": support.settings.shortcuts.get(name), "isLocked": name in session.saved_classes}
            for name in support.class_names
        ],
        "imageCount": len(session.collection.images),
        "pendingCount": len(pipeline.list_pending_images()),
        "estimate": pipeline.diagnostics.estimate if pipeline.diagnostics else None,
        "estimateText": _format_estimate(pipeline),
        "finetuning": {"percent": job.percent, "isCancelled": job.is_cancelled} if job else None,
        "finetuningText": _format_finetuning(pipeline),
        "undo": _describe_last_transaction(session.history.undo_stack),
        "redo": _describe_last_transaction(session.history.redo_stack),
        "notice": session.notice._asdict() if session.notice else None,
        "problems": _list_problems(session),
        "outputDirectory": str(support.output_directory),
    }


def _describe_last_transaction(stack: Sequence[Transaction]) -> dict[str, Any] | None:
    return {"id": stack[-1].id, "description": stack[-1].description} if stack else None


def _describe_group(group: Group) -> dict[str, Any]:
    return {
        "key": group.key,
        "title": group.title,
        "note": group.note,
        "className": group.class_name,
        "ids": [card.id for card in group.cards],
        "pendingIds": [card.id for card in group.list_pending_cards()],
    }


def _list_problems(session: ReviewSession) -> list[str]:
    problems = session.pipeline.errors
    decoding_errors = session.pipeline.store.errors
    for path, example in session.support.examples.items():
        if not example.content_hash or example.content_hash in decoding_errors:
            problems.append(f"This example cannot be read, and is left out: {path}")
    try:
        check_spelling(session.support.class_directories)
    except UserError as error:
        problems.append(str(error))
    return problems


def _format_estimate(pipeline: Pipeline) -> str:
    if not pipeline.fit:
        if pipeline.options.model.reads_text:
            return "Add two classes to start sorting. Their names are enough."
        return "Label photos of two classes to start sorting."
    if not pipeline.diagnostics:
        return "Checking how well the sorting works…"
    if pipeline.diagnostics.estimate:
        return messages.format_estimate(pipeline.diagnostics.estimate)
    if pipeline.resolved.classifier.transductive:
        return "This kind of classifier cannot tell how often it is right."
    if pipeline.fit.predictor.finetuned:
        return "The labels have changed since fine-tuning, so it is not known how often the sorting is right."
    return "Label a second photo of each class to see how often the sorting is right."


def _format_advice(diagnostics: Diagnostics | None, unlabelled_count: int, labelled_count: int) -> str:
    if labelled_count and not unlabelled_count:
        return "Every photo has your label. You can copy them into folders."
    if diagnostics and diagnostics.is_converged:
        return "More labels will gain little: check any unsure photos, then copy into folders."
    return ""


def _format_finetuning(pipeline: Pipeline) -> str:
    model = pipeline.finetuned
    if not model:
        return pipeline.finetuning_outcome
    estimate = model.predictor.cv_score
    accuracy_after = estimate["accuracy"] if estimate else None
    result = messages.format_finetuning_result(model.accuracy_before, accuracy_after, model.example_count)
    return f"{result} {pipeline.finetuning_outcome}".strip()


def _build_query_cards(
    images: Sequence[QueryImage],
    labels: Mapping[str, str],
    predictions: Mapping[str, RankedPrediction],
    class_names: Collection[str],
) -> dict[str, Card]:
    """`predictions` can lag behind an edit, and so name a class that is not in `class_names`."""
    cards = {}
    for image_id, _, name, _, content_hash, error in images:
        label = labels.get(content_hash)
        prediction = predictions.get(content_hash)
        if prediction is None or prediction.label not in class_names:
            cards[image_id] = Card(image_id, name, label, None, None, None, "", error, bool(content_hash))
            continue
        predicted, second, percent, reason = prediction
        alternative = second if label in (None, predicted) else predicted
        badge = "" if label else _UNSURE_BADGES[reason]
        offered = alternative if alternative in class_names else None
        cards[image_id] = Card(image_id, name, label, predicted, offered, percent, badge, "", True)
    return cards


class _PlacementBuilder:
    """Moves cards into the special groups. An example that is not also a query gets a card when it is placed."""

    def __init__(
        self,
        cards: dict[str, Card],
        images: Sequence[QueryImage],
        examples: Mapping[str, Example],
        labels: Mapping[str, str],
    ) -> None:
        self.placements: dict[str, Placement] = {}
        self._cards = cards
        self._labels = labels
        self._query_ids = {image.content_hash: image.id for image in images}
        self._example_paths = {example.content_hash: path for path, example in examples.items()}

    def place_suggestions(self, suggestions: Sequence[str]) -> None:
        for content_hash in suggestions:
            if content_hash in self._query_ids and content_hash not in self._labels:
                self._place_card(content_hash, "suggested")

    def place_suspected_errors(
        self, suspected_errors: Mapping[str, str], verified_hashes: Collection[str], class_names: Collection[str]
    ) -> None:
        for content_hash, predicted in suspected_errors.items():
            is_current = predicted in class_names and self._labels.get(content_hash) not in (None, predicted)
            if is_current and content_hash not in verified_hashes:
                self._place_card(content_hash, "suspected", badge=f"Looks like {predicted}", alternative=predicted)

    def place_duplicates(self, duplicate_groups: Sequence[Sequence[str]]) -> None:
        for set_number, content_hashes in enumerate(duplicate_groups, 1):
            for content_hash in content_hashes:
                if content_hash in self._labels:
                    self._place_card(content_hash, "duplicates", badge=f"Set {set_number}")

    def _place_card(self, content_hash: str, group_key: str, **changes: Any) -> None:
        card_id = self._query_ids.get(content_hash, content_hash)
        if card_id in self.placements:
            return
        if card_id not in self._cards:
            name = os.path.basename(self._example_paths[content_hash])
            self._cards[card_id] = Card(card_id, name, self._labels[content_hash], None, None, None, "", "", True)
        self._cards[card_id] = self._cards[card_id]._replace(**changes)
        self.placements[card_id] = Placement(group_key, len(self.placements))
