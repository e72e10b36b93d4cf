"""Sentences for the page. Its readers are not programmers."""

from collections.abc import Sequence
from typing import Any

from fsljax.datasets.names import NONE_DIRECTORY
from fsljax.errors import format_truncated_list
from fsljax.review.image_collection import ChangeCounts

NONE_TITLE = "None of them"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_label(label: str) -> str:
    return f"“{NONE_TITLE if label == NONE_DIRECTORY else label}”"


def format_estimate(estimate: dict[str, Any]) -> str:
    """Words the class-balanced accuracy in `Predictor.cv_score`, with its confidence interval."""
    accuracy = f"About {estimate['accuracy']:.0f}% of the photos of your classes are sorted correctly"
    if "interval" not in estimate:  # a classifier saved in format 3 or earlier
        return f"{accuracy}."
    low, high = estimate["interval"]
    if estimate["unevaluated_classes"]:
        names = format_truncated_list(list(map(str, estimate["unevaluated_classes"])), 3)
        return (
            f"Between {low:.0f}% and {high:.0f}% of the photos of your classes are sorted correctly. "
            f"To narrow that, label a second photo of {names}."
        )
    return f"{accuracy} (probably {low:.0f}% to {high:.0f}%), counting all classes equally."


def format_finetuning_result(accuracy_before: float | None, accuracy_after: float | None, example_count: int) -> str:
    subject = f"Fine-tuned on {format_count(example_count, 'example')}"
    if accuracy_before is None or accuracy_after is None:
        return f"{subject}."
    return f"{subject}: {accuracy_before:.0f}% correct before, {accuracy_after:.0f}% after."


def format_changes(noun: str, counts: ChangeCounts) -> list[str]:
    verbs = "added", "removed", "changed"
    return [f"{format_count(count, noun)} {verb}" for verb, count in zip(verbs, counts, strict=True) if count]


def format_disk_notice(changes: Sequence[str]) -> str:
    return f"Changed outside this page: {format_truncated_list(changes, 8)}."


def format_os_error(error: OSError) -> str:
    location = f" ({error.filename})" if error.filename else ""
    return f"That did not work: {error.strerror or error}{location}. Check the disk and the folder, and try again."
