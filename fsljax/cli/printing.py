"""Prints results as tables and JSON, on standard output."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

from fsljax.errors import escape_control_characters, format_truncated_list

Record = dict[str, Any]

_COLUMN_SEPARATOR = "   "
_MAX_CONFUSION_CLASSES = 50
_FEATURE_DESCRIPTIONS = {"pooled": "pooled features", "tuned": "tuned features", "maps": "feature maps"}
_TUNING_DESCRIPTIONS = {
    "size": "resolution, in pixels",
    "flip": "average with the horizontal flip",
    "turned_weight": "weight of the 90-degree rotations",
    "previous_weight": "weight of the penultimate block",
    "details_weight": "weight of the patch statistics",
    "root": "signed square root",
    "centre": "subtract the base-class mean",
    "classifiers": "classifiers (1 shot, more shots)",
    "temperatures": "temperatures (1 shot, more shots)",
}


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))


def print_predictions_json(predictions: Iterable[Any], metadata: Record) -> None:
    """Prints one JSON object, with one prediction per line.

    Streaming avoids holding the output in memory, and Python's C encoder does not support indentation.

    Args:
        predictions: Objects with a `to_json` method, for the "predictions" field.
        metadata: The remaining fields. Must not be empty.
    """
    print('{\n "predictions": [', end="")
    separator = ""
    for prediction in predictions:
        sys.stdout.write(f"{separator}\n  {json.dumps(prediction.to_json())}")
        separator = ","
    print("\n ]," + json.dumps(metadata, indent=1).removeprefix("{"))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints `rows` as left-aligned columns under `headings`. Avoids `rich.Table`, which takes 1 ms per row."""
    cells = [[escape_control_characters(str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    header, *body = (_COLUMN_SEPARATOR.join(map(set_cell_size, row, widths)) for row in cells)
    print("\n".join(line.rstrip() for line in (header, "─" * cell_len(header), *body)))


def print_predictions(predictions: Iterable[Any]) -> None:
    """Prints the table of `fsljax predict`, with one row for each of `predictions`."""

    def format_row(prediction: Any) -> list[str]:
        note = f"unsure: {prediction.reason}" if prediction.reason else ""
        return [prediction.path, prediction.label, f"{prediction.probability:.0%}", note]

    print_table(["image", "label", "probability", ""], map(format_row, predictions))


def _format_percentage(percentage: float | None) -> str:
    return "-" if percentage is None else f"{percentage:.0f}%"


def print_score(scores: Record) -> None:
    """Prints the report of `fsljax score`, given the `scores` that its `--json` option prints."""
    _print_score_summary(scores)
    print()
    class_rows = [
        [name, metrics["count"], _format_percentage(metrics["precision"]), _format_percentage(metrics["recall"])]
        for name, metrics in scores["classes"].items()
    ]
    print_table(["class", "images", "precision", "recall"], class_rows)
    if len(scores["classes"]) <= _MAX_CONFUSION_CLASSES:
        _print_confusion_matrix(list(scores["classes"]), scores["confusion"])
    if scores["mistakes"]:
        print("\nMisclassified images, by descending probability:")
        error_rows = [
            [error["path"], error["truth"], error["label"], f"{error['probability']:.0%}"]
            for error in scores["mistakes"]
        ]
        print_table(["image", "true class", "predicted class", "probability"], error_rows)


def _print_score_summary(scores: Record) -> None:
    low, high = scores["interval"]
    print(f"Accuracy: {scores['accuracy']:.1f}% of {scores['count']:,} images (95% interval {low:.1f} to {high:.1f}).")
    class_sizes = {metrics["count"] for metrics in scores["classes"].values() if metrics["count"]}
    if len(class_sizes) > 1:
        print(f"Class-balanced accuracy: {scores['balanced_accuracy']:.1f}%.")

    unsure_summary = f"{_format_percentage(scores['unsure'])} are marked unsure"
    errors = scores["mistakes"]
    if errors:
        unsure_error_count = sum(error["unsure"] for error in errors)
        unsure_summary += f", including {unsure_error_count} of the {len(errors)} misclassified images"
    print(f"{unsure_summary}.")

    excluded = scores["left_out"]
    if excluded["examples"]:
        print(f"Excluded {excluded['examples']} image(s) that are support images, or near duplicates of one.")
    if excluded["copies"]:
        print(f"Excluded {excluded['copies']} duplicates of other images.")
    unknown = scores["strangers"]
    if unknown["count"]:
        print(
            f"Excluded {unknown['count']} image(s) of {format_truncated_list(unknown['labels'])}, for which the "
            f"classifier has no class. It marks {_format_percentage(unknown['unsure'])} of them unsure."
        )


def _print_confusion_matrix(class_names: list[str], confusion: list[list[int]]) -> None:
    print("\nConfusion matrix (rows: true class, columns: predicted class):")
    class_numbers = [str(index + 1) for index in range(len(class_names))]
    rows = [
        [f"{number} {name}", *(count or "." for count in counts)]
        for number, name, counts in zip(class_numbers, class_names, confusion, strict=True)
    ]
    print_table(["", *class_numbers], rows)


def describe_data(summary: Record) -> str:
    """Returns a one-line description of a dataset, given its `summary` from `Store.get_summary`."""
    parts = [summary["form"], summary["benchmark"]]
    if summary["box_crop"]:
        parts.append("cropped to the bounding boxes")
    if summary["held_out"] == "pictures":
        parts.append("held-out images of the training classes, not novel classes")
    return ", ".join(filter(None, parts))


def _format_result_cells(result: Record) -> list[str]:
    """Returns the cells for the task, the classifier, the inference mode and the accuracy."""
    return [
        f"{result['way']}-way {result['shot']}-shot",
        result["classifier"],
        "transductive" if result["transductive"] else "inductive",
        f"{result['accuracy']:.2f} ± {result['ci95']:.2f}",
    ]


def print_results(evaluation: Record) -> None:
    """Prints `evaluation`, the return value of `fsljax.evaluate` or `fsljax.train`."""
    _print_evaluation_header(evaluation)
    results = evaluation["results"]
    baseline = results[0]["classifier"]
    gains = {
        (row["shot"], row["classifier"]): f"{row['difference']:+.2f} ± {row['ci95']:.2f}"
        for row in evaluation["differences"]
        if row["against"] == baseline
    }
    headings = ["task", "classifier", "inference", "accuracy (%, 95% interval)", "input"]
    if gains:
        headings.append(f"gain over {baseline}")

    rows = []
    for result in results:
        gain = gains.get((result["shot"], result["classifier"]), "")
        rows.append([*_format_result_cells(result), _FEATURE_DESCRIPTIONS[result["features"]], gain])
    for result in evaluation.get("pixel_baseline", []):
        rows.append([*_format_result_cells({**result, "classifier": "raw pixels (baseline)"}), "pixels", ""])
    rows.sort(key=lambda row: (len(row[0]), row[0]))  # by task, with "5-shot" before "10-shot"
    print_table(headings, [row[: len(headings)] for row in rows])
    if len({result["features"] for result in results}) > 1:
        print("\nWhere two classifiers take different features, the gain includes the effect of the features.")


def _print_evaluation_header(evaluation: Record) -> None:
    results = evaluation["results"]
    first = results[0]
    query_counts = " or ".join(dict.fromkeys(str(result["queries"]) for result in results))
    sampling = f"{first['episodes']:,} episodes of {query_counts} queries per class"
    if first["imbalance"]:
        sampling += f", Dirichlet({first['imbalance']:g}) class proportions"
    print(f"Data: {describe_data(evaluation['data'])}")
    print(f"Split: {first['split']}; {sampling}")
    for note in _describe_leaks(evaluation):
        print(note)
    print(f"The backbone {'saw' if first['outside_data'] else 'saw no'} outside data.\n")


def _describe_leaks(evaluation: Record) -> Iterator[str]:
    duplicates = evaluation["data"]["copies"]
    if duplicates and duplicates["left_out"]:
        yield f"{duplicates['left_out']} exact duplicates were excluded from the data."
    if duplicates and duplicates["across_splits"]:
        yield f"{duplicates['across_splits']} images are in two splits, as published."
    leaks = evaluation["leaks"]
    if leaks["seen_pictures_left_out"]:
        yield f"{leaks['seen_pictures_left_out']} images that the model had seen were excluded."
    if not leaks["pictures_compared"]:
        yield "The model has no record of the images that it has seen, so only class names were compared."
    if leaks["tuned_on"]:
        yield "The model was tuned on these classes, so its accuracy is optimistic."


def print_report(results: list[Record]) -> None:
    """Prints the table of `fsljax report`, with one row for each of the pooled `results`."""
    headings = ["run", "data", "seeds", "task", "classifier", "inference", "accuracy (%, 95% interval)", "published"]
    print_table(headings, map(_format_report_row, results))


def _format_report_row(result: Record) -> list[object]:
    data_notes = [result["data"]["benchmark"] or result["data"]["form"]]
    if result["outside_data"]:
        data_notes.append("outside data")
    if result["held_out"] == "pictures":
        data_notes.append("held-out images")
    data_notes.append(result["reading"])
    data_cell = ", ".join(filter(None, data_notes))
    published = f"{result['paper']:.2f}" if result["paper"] else ""
    return [result["name"], data_cell, len(result["seeds"]), *_format_result_cells(result), published]


def print_feature_transform(settings: Record) -> None:
    """Prints `settings`, the fields of a model's `FeatureTransform` and `ClassifierSelection`."""
    rows = [(_TUNING_DESCRIPTIONS[name], _format_setting(value)) for name, value in settings.items()]
    print_table(["setting", "value"], rows)


def _format_setting(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ", ".join(map(_format_setting, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3g}"
    return str(value)
