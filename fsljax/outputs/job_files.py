"""Checks and writes the output files of `predict` and `score`.

`contact_sheet` and `plots` are imported only for the options that need them, since Matplotlib is slow to import.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from fsljax import console, files
from fsljax.errors import UserError, format_truncated_list
from fsljax.outputs import guard, sorting
from fsljax.outputs.guard import OutputFile
from fsljax.prediction import classifier_file
from fsljax.prediction.job import Job
from fsljax.prediction.results import Prediction


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """The output paths of a job. None disables an output.

    Attributes:
        save: The file for the fitted classifier.
        sheet: The file for the contact sheet, or for its first page.
        confusion: The file for the confusion matrix plot.
        copy_to: The directory that the queries are copied into, with one subdirectory per label.
    """

    save: str | None = None
    sheet: str | None = None
    confusion: str | None = None
    copy_to: str | None = None


def exclude_sheet_pages(query_paths: list[str], sheet_path: str | None) -> list[str]:
    """Returns `query_paths` without the pages that an earlier run wrote for the contact sheet `sheet_path`.

    Raises:
        UserError: If there is a `sheet_path`, and no query remains.
    """
    if not sheet_path:
        return query_paths
    from fsljax.outputs import contact_sheet

    remaining_paths = [path for path in query_paths if not contact_sheet.is_page(path, sheet_path)]
    if not remaining_paths:
        raise UserError(f"Found no images other than the pages of --sheet={sheet_path}.")
    return remaining_paths


def check_output_files(options: OutputOptions, query_paths: Sequence[str]) -> list[OutputFile]:
    """Checks a job's outputs, before any work is done.

    Args:
        options: The output paths.
        query_paths: The query files, which determine the contact sheet's page count and must not be overwritten.

    Returns:
        The files that the job may write, other than those in `options.copy_to`.

    Raises:
        UserError: If an output is not writable, or would overwrite an input, another output or a file of the user's.
    """
    output_files = []
    if options.sheet:
        output_files += _describe_sheet_pages(options.sheet, len(query_paths))
    if options.confusion:
        output_files.append(_describe_confusion_plot(options.confusion))
    if options.save:
        output_files.append(OutputFile("--save", options.save, "classifier", classifier_file.is_classifier_file))
    guard.check_outputs(output_files, query_paths)
    if options.copy_to:
        _check_copy_target(options.copy_to, output_files)
    return output_files


def write_output_files(
    options: OutputOptions, job: Job, predictions: list[Prediction], sheet_predictions: list[Prediction]
) -> bool:
    """Writes the classifier, the contact sheet and the sorted copies.

    Call it before printing the results, since a reader such as `head` may close the pipe.

    Args:
        options: The output paths.
        job: The job whose classifier is saved.
        predictions: The images to copy.
        sheet_predictions: The images to show on the contact sheet.

    Returns:
        Whether every copy could be written.
    """
    if options.save:
        classifier_file.save_classifier(job.predictor, options.save)
        console.log_info(f"Saved the classifier as {options.save}")
    if options.sheet:  # before copying, which may move a query that is itself a copy
        _write_contact_sheet(options.sheet, sheet_predictions)
    if not options.copy_to:
        return True
    result = sorting.sort_predictions(options.copy_to, predictions, job.support_paths)
    console.log_info(result.format_summary(options.copy_to))
    return not result.unwritable


def write_confusion_plot(path: str, classes: list[str], counts: list[list[int]]) -> None:
    """Plots a confusion matrix.

    Args:
        path: The file to write. Its suffix selects the format.
        classes: The class names.
        counts: A row for each true class, and a column for each predicted class.
    """
    from fsljax import plots
    from fsljax.plots import confusion

    with guard.guard_outputs(_describe_confusion_plot(path)):
        plots.save_figure(confusion.plot_confusion_matrix(classes, counts), path)
    _log_class_legend("--confusion", classes)


def _check_copy_target(copy_to: str, output_files: Sequence[OutputFile]) -> None:
    sorting.check_output_directory(copy_to)
    directory = files.resolve_path(copy_to)
    prefix = f"Cannot write --copy-to={copy_to}"
    guard.check_writable(directory, prefix)
    for output in output_files:
        if directory.is_relative_to(files.resolve_path(output.path)):
            raise UserError(f"{prefix}: {output.option} writes the file {output.path}.")


def _write_contact_sheet(sheet_path: str, predictions: list[Prediction]) -> None:
    from fsljax.outputs import contact_sheet

    if not predictions:
        console.log_info(f"There are no images to show, so --sheet={sheet_path} was not written.")
        return
    pages = _describe_sheet_pages(sheet_path, len(predictions))
    with guard.guard_outputs(*pages):
        contact_sheet.write_sheet(predictions, sheet_path)
    for path in contact_sheet.list_stale_pages(sheet_path, len(pages)):  # their labels are out of date
        if guard.is_replaceable(pages[0]._replace(path=path)):
            path.unlink()
    if len(pages) > 1:
        first_name, last_name = Path(pages[0].path).name, Path(pages[-1].path).name
        console.log_info(f"The contact sheet has {len(pages)} pages, from {first_name} to {last_name}.")
    _log_class_legend("--sheet", predictions[0].classes)


def _log_class_legend(option: str, classes: Sequence[str]) -> None:
    from fsljax.plots import fonts

    numbered_names = list(fonts.number_undrawable_names(classes).values())
    if numbered_names:
        legend = format_truncated_list(numbered_names, len(classes))
        console.log_info(f"No installed font covers these classes, so {option} numbers them: {legend}.")


def _describe_sheet_pages(sheet_path: str, image_count: int) -> list[OutputFile]:
    from fsljax.outputs import contact_sheet

    paths = contact_sheet.list_pages(sheet_path, image_count)
    return [OutputFile("--sheet", path, "contact sheet", contact_sheet.is_sheet) for path in paths]


def _describe_confusion_plot(path: str) -> OutputFile:
    from fsljax import plots

    plots.get_file_format(path)  # raises UserError for an unsupported suffix
    return OutputFile("--confusion", path, "plot", plots.is_plot)
