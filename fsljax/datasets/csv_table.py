"""Parses CSV files that spreadsheets export or that are written by hand."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from fsljax.errors import UserError, escape_control_characters
from fsljax.images.walk import normalize_unicode

LIST_SUFFIXES = (".csv", ".tsv")
PREDICTION_HEADINGS = ["path", "label", "probability", "unsure"]  # the first columns of `predict --csv`
_DELIMITERS = ",;\t|"
_MAX_HEADER_SEARCH_ROWS = 20
# Leading apostrophes are part of the pattern so that `escape_cell` is invertible.
_FORMULA_START = re.compile(r"'*(\s*[=+\-@]|[\t\r])")


class EncodingError(UserError):
    """A text file is neither UTF-8 nor UTF-16 with a byte-order mark."""


class Record(NamedTuple):
    """A non-empty row of a CSV file.

    Attributes:
        line_number: The 1-based line on which the row ends.
        cells: The stripped cells, without trailing empty ones.
    """

    line_number: int
    cells: list[str]

    def get_cell(self, column: int) -> str:
        """Return the cell at index `column`, or "" if the row is shorter."""
        return self.cells[column] if column < len(self.cells) else ""


def read_text(path: Path) -> str:
    """Read a text file as UTF-8, or as UTF-16 if a byte-order mark declares it.

    Args:
        path: The file to read.

    Returns:
        The text, without a byte-order mark.

    Raises:
        EncodingError: For any other encoding. A legacy code page cannot be identified from its bytes.
    """
    content = path.read_bytes()
    encoding = "utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line_number = len(content[: error.end].splitlines())
        raise EncodingError(
            f"{path}, line {line_number}: the text is not valid UTF-8. Save the file as UTF-8 (in Excel, as "
            "'CSV UTF-8')."
        ) from error


def escape_cell(text: str) -> str:
    """Escape `text`, so that a spreadsheet does not evaluate it as a formula and a terminal does not interpret it."""
    return escape_control_characters(f"'{text}" if _FORMULA_START.match(text) else text, keep="\t\r\n")


def _unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA_START.match(cell) else cell


def normalize_heading(heading: str) -> str:
    """Return `heading` in lowercase, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", heading.lower())


def parse_records(path: Path, text: str, is_first_row: Callable[[list[str]], bool]) -> list[Record]:
    """Parse a table with an unknown delimiter, which title rows may precede.

    Args:
        path: The path of the file, for error messages.
        text: The content of the file.
        is_first_row: Whether a row with the given cells starts the table.

    Returns:
        The records from the first row onwards, under the first delimiter that gives such a row. Empty if none does.

    Raises:
        UserError: If `text` is not valid CSV.
    """
    try:
        for delimiter in _DELIMITERS:
            records = _iterate_records(text, delimiter)
            for record in itertools.islice(records, _MAX_HEADER_SEARCH_ROWS):
                if is_first_row(record.cells):
                    return [record, *records]
    except csv.Error as error:
        raise UserError(f"Cannot parse {path} as CSV: {error}. Check for an unclosed quotation mark.") from error
    return []


def _iterate_records(text: str, delimiter: str) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    for raw_cells in reader:
        cells = [normalize_unicode(_unescape_formula(cell.strip()).strip()) for cell in raw_cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Record(reader.line_num, cells)
