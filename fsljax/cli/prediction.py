"""The commands on a user's own images: `predict`, `score` and `embed`."""

import dataclasses
import io
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from fsljax import console
from fsljax.cli import printing
from fsljax.cli.data import get_read_options
from fsljax.datasets.listing import ReadOptions
from fsljax.errors import UserError, escape_control_characters
from fsljax.loading import load
from fsljax.outputs import feature_file, guard, job_files, job_inputs
from fsljax.outputs.csv_file import write_csv
from fsljax.outputs.job_files import OutputOptions
from fsljax.prediction import metrics
from fsljax.prediction.class_names import read_classes_option
from fsljax.prediction.job import Job, JobOptions, encode_readable_files, find_saved_classifier
from fsljax.prediction.results import Prediction


@dataclasses.dataclass(frozen=True)
class _Options:
    """The parsed options that `predict` and `score` share."""

    job: JobOptions
    output: OutputOptions
    reading: ReadOptions
    support_split: str | None
    reviewed: bool


def predict(args: Namespace) -> None:
    """Runs `fsljax predict`."""
    only_saves = args.save and not (args.sheet or args.copy_to or args.suggest)
    if not args.pictures and not only_saves:
        raise UserError("No query images given. Pass image files or directories, or only --save=FILE.")
    options = _parse_options(args)
    query_paths = job_inputs.read_queries(args.pictures, [args.copy_to, args.support])
    query_paths = job_files.exclude_sheet_pages(query_paths, args.sheet)

    job = _create_job(options, args.pictures, query_paths).prepare(len(query_paths))
    predictions, summary = job.predict(query_paths)
    all_copied = job_files.write_output_files(options.output, job, predictions, sheet_predictions=predictions)

    if args.json:
        printing.print_predictions_json(predictions, summary)
    else:
        if args.csv:
            _print_csv(job.predictor.classes, predictions)
        elif predictions:
            printing.print_predictions(predictions)
        _log_suggestions(summary)
    _check_all_copied(all_copied, args.copy_to)


def score(args: Namespace) -> None:
    """Runs `fsljax score`."""
    options = _parse_options(args, confusion=args.confusion)
    true_labels = job_inputs.read_check_set(args.check_set, args.copy_to, options.reading, args.split, args.reviewed)
    paths = job_files.exclude_sheet_pages(list(true_labels), args.sheet)

    job = _create_job(options, [args.check_set], paths)
    true_labels = metrics.match_labels_to_classes(true_labels, job.predictor.classes)
    job = job.prepare(len(paths))
    predictions, summary = job.score(paths, true_labels)

    if args.confusion:
        job_files.write_confusion_plot(args.confusion, list(summary["classes"]), summary["confusion"])
    mistake_paths = {mistake["path"] for mistake in summary["mistakes"]}
    mistakes = [prediction for prediction in predictions if prediction.path in mistake_paths]
    all_copied = job_files.write_output_files(options.output, job, predictions, sheet_predictions=mistakes)

    if args.json:
        printing.print_json(summary)
    else:
        if args.csv:
            _print_csv(job.predictor.classes, predictions)
        else:
            printing.print_score(summary)
        _log_suggestions(summary)
    _check_all_copied(all_copied, args.copy_to)


def embed(args: Namespace) -> None:
    """Runs `fsljax embed`."""
    paths = job_inputs.read_queries(args.pictures)
    output = guard.OutputFile("--out", args.out, "feature file", feature_file.is_feature_file)
    guard.check_outputs([output], paths)
    model = load(args.model).at(args.size, args.precision or "auto")
    encoded = encode_readable_files(model, model.embedding_kind, paths)
    with guard.guard_outputs(output):
        feature_file.write_feature_file(args.out, encoded.paths, encoded.features)
    row_count, dimension = encoded.features.shape
    print(escape_control_characters(f"Wrote {row_count:,} feature vectors of dimension {dimension:,} to {args.out}"))


def _parse_options(args: Namespace, confusion: str | None = None) -> _Options:
    job_options = JobOptions(
        support=args.support,
        models=tuple(args.model or ()),
        descriptions=None if args.classes is None else read_classes_option(args.classes),
        size=args.size,
        precision=args.precision,
        classifier=args.classifier,
        features=args.features,
        finetune=args.finetune,
        skip_unreadable=bool(args.skip_unreadable),
        unsure_level=args.unsure,
        suggestion_count=args.suggest,
    )
    output_options = OutputOptions(save=args.save, sheet=args.sheet, confusion=confusion, copy_to=args.copy_to)
    return _Options(job_options, output_options, get_read_options(args), args.support_split, args.reviewed)


def _create_job(options: _Options, query_arguments: Sequence[str], query_paths: Sequence[str]) -> Job:
    """Checks the output paths, and then loads or fits the classifier.

    Args:
        options: The parsed options.
        query_arguments: The queries as given on the command line, which may be directories.
        query_paths: The image files that they expand to.
    """
    output_files = job_files.check_output_files(options.output, query_paths)
    if classifier_path := find_saved_classifier(options.job):
        return Job.load(options.job, classifier_path)
    if not options.job.support:
        if options.job.descriptions:
            return Job.fit(options.job, [], [])
        raise UserError(
            "--support is required: a directory with one subdirectory per class, or a saved classifier. "
            "To classify from class names alone, give --classes=NAME,NAME."
        )
    paths, labels = job_inputs.read_support(
        options.job.support,
        query_arguments,
        options.output.copy_to,
        options.reading,
        options.support_split,
        options.reviewed,
    )
    guard.check_outputs(output_files, paths)
    return Job.fit(options.job, paths, labels)


def _print_csv(classes: list[Any], predictions: list[Prediction]) -> None:
    """Prints in UTF-8 whatever the locale, since the label list reader accepts no other encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    write_csv(sys.stdout, classes, predictions)


def _log_suggestions(summary: dict[str, Any]) -> None:
    if "suggested" in summary:
        paths = map(escape_control_characters, summary["suggested"])
        console.log_info("\n  ".join(["Suggested images to label next, best first:", *paths]))


def _check_all_copied(all_copied: bool, copy_to: str | None) -> None:
    if not all_copied:
        raise UserError(f"Some images could not be written to --copy-to={copy_to}. A rerun copies only those.")
