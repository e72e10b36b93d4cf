"""Parses `--classes`, and converts class names to the prompts of a text tower."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fsljax import files
from fsljax.datasets.names import NONE_DIRECTORY, UNSURE_DIRECTORY, check_spelling, match_class_names
from fsljax.errors import UserError, format_truncated_list

Descriptions = dict[Any, str]  # by class label; "" if the label itself describes the class
ClassNames = Sequence[str] | Mapping[Any, str]

_WORD_BOUNDARY = re.compile(r"[\s_-]+|(?<=[a-z])(?=[A-Z])")


def make_prompt(label: Any, description: str = "") -> str:
    """Returns the text to embed for a class: its `description`, or else the words of its `label`, in a template."""
    text = description or _WORD_BOUNDARY.sub(" ", str(label))
    return f"a photo of {text.strip().removesuffix('.').lower()}."


def read_classes_option(value: str) -> Descriptions:
    """Parses the value of `--classes`.

    Args:
        value: Comma-separated names, or a UTF-8 file with one name per line. In the file, a tab or else a colon
            separates a name from its description.

    Raises:
        UserError: If the file is unreadable, or a name is empty, reserved or repeated.
    """
    if not (value.lower().endswith(".txt") or os.path.isfile(value)):
        return _build_descriptions((name.strip(), "") for name in value.split(","))
    try:
        lines = files.resolve_path(value).read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise UserError(f"Cannot read --classes={value}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"--classes={value} must be UTF-8 text with one class name per line.") from error
    rows = (line.strip().partition("\t" if "\t" in line.strip() else ":") for line in lines if line.strip())
    return _build_descriptions((name.strip(), description.strip()) for name, _, description in rows)


def parse_class_names(class_names: ClassNames, labels: Sequence[Any]) -> Descriptions:
    """Converts the parameter `class_names` of `FewShotClassifier`.

    Args:
        class_names: Names, or a description by label. With integer `labels`, name `i` describes label `i`.
        labels: The labels of the support images.

    Raises:
        UserError: If `class_names` is invalid, or does not have the type of `labels`.
    """
    if isinstance(class_names, str) or not isinstance(class_names, Iterable):
        raise UserError(f"class_names must be a list of names or a dict of descriptions, not {class_names!r}.")
    label_values = np.unique(np.asarray(labels)).tolist()
    if isinstance(class_names, Mapping):
        pairs = [(np.asarray(label).item(), description) for label, description in class_names.items()]
    elif label_values and isinstance(label_values[0], int):
        pairs = list(enumerate(class_names))
        if not set(label_values) <= set(range(len(pairs))):
            raise UserError(f"Integer labels index class_names, so they must be from 0 to {len(pairs) - 1}.")
    else:
        pairs = [(np.asarray(name).item(), "") for name in class_names]
    if not all(isinstance(description, str) for _, description in pairs):
        raise UserError("Every name and description in class_names must be a string.")
    if len({isinstance(label, str) for label in [*label_values, *dict(pairs)]}) > 1:
        raise UserError("The labels in class_names and y must have one type, but only some of them are strings.")
    return _build_descriptions(pairs)


def match_descriptions(descriptions: Descriptions, labels: Sequence[Any]) -> Descriptions:
    """Respells each key of `descriptions` as the one of the support `labels` that it matches, if there is one."""
    names = [name for name in descriptions if isinstance(name, str)]
    matches = match_class_names(names, {str(label) for label in labels})
    return {matches.get(name, name): description for name, description in descriptions.items()}


def _build_descriptions(pairs: Iterable[tuple[Any, str]]) -> Descriptions:
    pairs = list(pairs)
    counts = Counter(str(label) for label, _ in pairs)
    if not counts or not all(name.strip() for name in counts):
        raise UserError("A class name is empty. Give at least one name, and no empty one.")
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise UserError(f"The class names {format_truncated_list(repeated)} are repeated. Give each name once.")
    if reserved := sorted(counts.keys() & {NONE_DIRECTORY, UNSURE_DIRECTORY}):
        raise UserError(f"The class names {format_truncated_list(reserved)} are reserved. Choose other names.")
    check_spelling(counts)
    return dict(pairs)
