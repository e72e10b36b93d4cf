"""Reads a label list: a CSV file with a column for the image file, its label and optionally its split."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from fsljax.datasets.csv_table import PREDICTION_HEADINGS, Record, normalize_heading, parse_records, read_text
from fsljax.datasets.listing import DataOptions, format_option
from fsljax.datasets.names import find_split_in_name, parse_split_name
from fsljax.errors import UserError, format_truncated_list
from fsljax.images.decode import IMAGE_SUFFIXES

# Patterns of normalized headings, in order of priority.
_IMAGE_WORD = "(image|picture|photo|img)"
_GENERIC_ID_PATTERN = "id|name"
_FILE_PATTERNS = (
    "filename",
    "filepaths?",
    "file",
    "path",
    "imagepath",
    _IMAGE_WORD,
    f"{_IMAGE_WORD}(file)?(name|path)?s?|f(ile)?names?",
    f"({_IMAGE_WORD}|file)(id|url)",
    _GENERIC_ID_PATTERN,
)
_LABEL_PATTERNS = (
    "label",
    "class",
    "classname",
    "category",
    "labels",
    "(label|category)name|species|breed|choice|diagnosis|target",
    "(class|label|category)(id|index)",
)
_SPLIT_PATTERNS = ("split|splitname|partition|subset",)
_BOOLEANS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_COLUMN_OPTIONS_HINT = f"{format_option('file_column', 'NAME')} and --label-column=NAME"

_RecordParser = Callable[[Record], str]


class Row(NamedTuple):
    """One image of a label list.

    Attributes:
        line_number: The 1-based line in the CSV file.
        file: The name or path of the image, as listed.
        label: The class name.
        split: "train", "val", "test", or "" if the list gives none.
    """

    line_number: int
    file: str
    label: str
    split: str


class LabelList(NamedTuple):
    """A parsed label list.

    Attributes:
        rows: One row per image.
        has_explicit_labels: Whether a known heading or `--label-column` identifies the label column.
        is_prediction: Whether `predict --csv` wrote the list, so that its paths are relative to the working directory.
    """

    rows: list[Row]
    has_explicit_labels: bool
    is_prediction: bool


class NotAListError(UserError):
    """No column of the CSV file refers to images."""


class UnlabelledListError(UserError):
    """The CSV file lists images, but has no unambiguous label column."""


class _Table(NamedTuple):
    path: Path
    headings: list[str]
    records: list[Record]

    def get_column(self, column: int) -> list[str]:
        return [record.get_cell(column) for record in self.records]

    def format_headings(self) -> str:
        return format_truncated_list(self.headings, 20)


def read_label_list(path: Path, options: DataOptions) -> LabelList:
    """Read a CSV file, and infer the columns that `options` does not name.

    Args:
        path: The CSV file.
        options: Supplies `file_column`, `label_column` and `split_column`.

    Returns:
        The rows. The image files are not looked up.

    Raises:
        NotAListError: If no column refers to images.
        UnlabelledListError: If there is no unambiguous label column.
        UserError: If a row is malformed.
    """
    table = _read_table(path, options)
    headings = table.headings
    file_column = _select_column(table, options.file_column, _FILE_PATTERNS)
    assert file_column is not None
    label_column = _select_column(table, options.label_column, _LABEL_PATTERNS)
    has_explicit_labels = label_column is not None
    other_columns = [
        column for column, name in enumerate(headings) if name and column not in (file_column, label_column)
    ]
    split_column, parse_split = _find_split_column(table, other_columns, options.split_column)

    label_candidates = [
        column
        for column in other_columns
        if column != split_column and not _has_column([headings[column]], _FILE_PATTERNS)
    ]
    if label_column is None and len(label_candidates) == 1:
        label_column = label_candidates[0]
    if not options.file_column and not _is_image_column(table, file_column, has_label_column=label_column is not None):
        raise NotAListError(
            f"Cannot identify the image column of {path}. Its columns are {table.format_headings()}. "
            f"Pass {_COLUMN_OPTIONS_HINT}."
        )
    if label_column is None:
        parse_label = _make_one_hot_parser(table, label_candidates)
    else:
        parse_label = functools.partial(Record.get_cell, column=label_column)

    # Certain published lists have headings for only their first columns. In any other list, an extra cell comes from
    # an unquoted label that contains the delimiter.
    uses_last_column = len(headings) - 1 in (file_column, label_column, split_column)
    allows_extra_cells = not uses_last_column and all(len(record.cells) > len(headings) for record in table.records)
    rows = []
    for record in table.records:
        if not allows_extra_cells:
            _check_cell_count(table, record)
        row = Row(record.line_number, record.get_cell(file_column), parse_label(record), parse_split(record))
        _check_row(path, record, row)
        rows.append(row)
    is_prediction = headings[: len(PREDICTION_HEADINGS)] == PREDICTION_HEADINGS
    return LabelList(rows, has_explicit_labels, is_prediction)


def _check_cell_count(table: _Table, record: Record) -> None:
    if len(record.cells) > len(table.headings):
        raise UserError(
            f"{table.path}, line {record.line_number}: {record.cells} has more cells than the {len(table.headings)} "
            "columns. Quote any label that contains the delimiter, or add a heading for the extra column."
        )


def _check_row(path: Path, record: Record, row: Row) -> None:
    location = f"{path}, line {record.line_number}"
    if "\n" in row.file or "\n" in row.label:
        raise UserError(f"{location}: a cell spans several lines. Add the closing quotation mark.")
    if not row.file or not row.label:
        raise UserError(f"{location}: {record.cells} lacks a file name or a label. Complete or delete the row.")


def _is_image_column(table: _Table, file_column: int, has_label_column: bool) -> bool:
    """A heading of just `id` or `name` also occurs in unrelated tables, and in class tables, where no value repeats."""
    if not _has_column([table.headings[file_column]], [_GENERIC_ID_PATTERN]):
        return True
    if table.records[0].get_cell(file_column).lower().endswith(IMAGE_SUFFIXES):
        return True
    column_values = [set(table.get_column(column)) for column in range(len(table.headings))]
    is_one_hot = all(values <= _BOOLEANS.keys() for column, values in enumerate(column_values) if column != file_column)
    has_repeated_values = any(len(values) < len(table.records) for values in column_values)
    return (has_label_column or is_one_hot) and has_repeated_values


def _read_table(path: Path, options: DataOptions) -> _Table:
    text = read_text(path)
    requested_file_pattern = _make_heading_pattern(options.file_column)
    requested_label_pattern = _make_heading_pattern(options.label_column)
    file_patterns = [requested_file_pattern] if requested_file_pattern else _FILE_PATTERNS
    label_patterns = [requested_label_pattern] if requested_label_pattern else _LABEL_PATTERNS

    def is_header_with_labels(cells: list[str]) -> bool:
        return _has_column(cells, file_patterns) and _has_column(cells, label_patterns)

    def is_header_with_files(cells: list[str]) -> bool:
        return _has_column(cells, file_patterns) and len(cells) > 1

    for is_header in (is_header_with_labels, is_header_with_files):
        records = parse_records(path, text, is_header)
        if records:
            headings = records[0].cells
            data_records = [record for record in records if record.cells != headings]
            if not data_records:
                raise UnlabelledListError(f"{path} has a header but no rows.")
            return _Table(path, headings, data_records)

    # Without a header, only two columns are unambiguous: an image file and its label.
    records = parse_records(path, text, lambda cells: len(cells) == 2 and cells[0].lower().endswith(IMAGE_SUFFIXES))
    if records and not requested_file_pattern and not requested_label_pattern:
        return _Table(path, ["filename", "label"], records)
    first_line = next((line for line in text.splitlines() if line.strip()), "")
    raise NotAListError(
        f"{path} has no header with the columns 'filename' and 'label'; it starts with {first_line[:200]!r}. "
        f"Add that header, or pass {_COLUMN_OPTIONS_HINT}."
    )


def _make_heading_pattern(heading: str) -> str:
    return re.escape(normalize_heading(heading))


def _find_column(headings: Sequence[str], patterns: Sequence[str]) -> int | None:
    """Return the index of the heading that matches the earliest of `patterns`."""
    normalized_headings = [normalize_heading(heading) for heading in headings]
    for pattern in patterns:
        for column, heading in enumerate(normalized_headings):
            if re.fullmatch(pattern, heading):
                return column
    return None


def _has_column(headings: Sequence[str], patterns: Sequence[str]) -> bool:
    return _find_column(headings, patterns) is not None


def _select_column(table: _Table, requested_heading: str, default_patterns: Sequence[str]) -> int | None:
    if not requested_heading:
        return _find_column(table.headings, default_patterns)
    column = _find_column(table.headings, [_make_heading_pattern(requested_heading)])
    if column is None:
        raise UnlabelledListError(
            f"{table.path} has no column {requested_heading!r}. Its columns are {table.format_headings()}."
        )
    return column


def _find_split_column(
    table: _Table, candidates: list[int], requested_heading: str
) -> tuple[int | None, _RecordParser]:
    """Return the split column, identified by its heading or by most of its values, and a parser for its cells."""
    if requested_heading == "none":
        return None, lambda record: ""
    split_column = _select_column(table, requested_heading, _SPLIT_PATTERNS)
    if split_column is not None:
        candidates = [split_column]
    for column in candidates:
        flagged_split = _get_flagged_split(table, column)
        if flagged_split:
            return column, functools.partial(_parse_split_flag, column, flagged_split)
        if split_column is None and _has_mostly_split_names(table.get_column(column)):
            split_column = column
    if split_column is None or not any(table.get_column(split_column)):
        return split_column, lambda record: ""
    return split_column, functools.partial(_parse_split_cell, table, split_column)


def _get_flagged_split(table: _Table, column: int) -> str | None:
    """Return the split that a boolean column such as `is_valid` or `is_training_image` marks, or else None."""
    heading = table.headings[column]
    if not normalize_heading(heading).startswith("is"):
        return None
    is_boolean = {cell.lower() for cell in table.get_column(column)} <= _BOOLEANS.keys()
    return find_split_in_name(heading) if is_boolean else None


def _has_mostly_split_names(cells: list[str]) -> bool:
    split_names = {cell for cell in set(cells) if parse_split_name(cell)}
    split_cells = [cell for cell in cells if cell in split_names]
    return len(split_cells) > len(cells) / 2


def _parse_split_flag(column: int, flagged_split: str, record: Record) -> str:
    if _BOOLEANS[record.get_cell(column).lower()]:
        return flagged_split
    return "test" if flagged_split == "train" else "train"


def _parse_split_cell(table: _Table, column: int, record: Record) -> str:
    cell = record.get_cell(column)
    split = find_split_in_name(cell)
    if not split:
        raise UserError(
            f"{table.path}, line {record.line_number}: the split is {cell!r}; expected train, val or test. Correct "
            f"it, or ignore the column {table.headings[column]!r} with {format_option('split_column', 'none')}."
        )
    return split


def _make_one_hot_parser(table: _Table, columns: list[int]) -> _RecordParser:
    """Return a label parser for a table that has one boolean column per class."""
    values = {cell.lower() or "0" for column in columns for cell in table.get_column(column)}
    if not columns or not values <= _BOOLEANS.keys():
        raise UnlabelledListError(
            f"Cannot identify the label column of {table.path}. Its columns are {table.format_headings()}. "
            f"Pass {format_option('label_column', 'NAME')}."
        )

    def parse_label(record: Record) -> str:
        labels = [table.headings[column] for column in columns if _BOOLEANS.get(record.get_cell(column).lower())]
        if len(labels) != 1:
            raise UserError(
                f"{table.path} has one-hot labels, but line {record.line_number} marks "
                f"{format_truncated_list(labels) or 'none'}. An image needs exactly one class: correct or delete "
                "the row."
            )
        return labels[0]

    return parse_label
