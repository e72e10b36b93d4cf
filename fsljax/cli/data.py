"""The `data` command, and the parsing of the data options that other commands share."""

import dataclasses
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from fsljax.cli import printing
from fsljax.datasets.listing import DataOptions, ReadOptions
from fsljax.datasets.sources import open_data
from fsljax.datasets.store import Split
from fsljax.errors import escape_control_characters, format_truncated_list

# The per-class size of a standard evaluation episode.
_SHOT_COUNT = 5
_QUERY_COUNT = 15


def get_store_overrides(args: Namespace) -> dict[str, Any]:
    """Returns the fields of `DataOptions` that are set in `args`."""
    values = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(DataOptions)}
    return {name: value for name, value in values.items() if value is not None}


def get_read_options(args: Namespace) -> ReadOptions:
    """Returns the options in `args` for reading labelled images."""
    return ReadOptions(**get_store_overrides(args))


def data(args: Namespace) -> None:
    """Runs `fsljax data`."""
    store = open_data(args.data, DataOptions(**get_store_overrides(args)))
    splits = [store.split(name) for name in store.split_names]
    notes = [*store.record["notes"], *_describe_small_classes(splits)]
    image_size = store.record["side"]
    if args.json:
        counts = {split.name: dict(zip(split.classes, split.counts.tolist(), strict=True)) for split in splits}
        details = {"side": image_size, "splits": counts, "notes": notes, "folder": str(store.directory)}
        printing.print_json({**store.get_summary(), **details})
        return
    print(f"Found: {printing.describe_data(store.get_summary())}")
    print(f"Stored at {image_size} px in {store.directory}, with fingerprint {store.fingerprint}\n")
    rows = [(split.name, len(split.classes), len(split), split.counts.min(), split.counts.max()) for split in splits]
    printing.print_table(["split", "classes", "images", "smallest class", "largest class"], rows)
    for note in notes:
        print(escape_control_characters(note))


def _describe_small_classes(splits: Sequence[Split]) -> list[str]:
    """Returns a note for each evaluation split with classes that are too small for a standard episode."""
    notes = []
    for split in splits:
        class_counts = zip(split.classes, split.counts, strict=True)
        small_classes = [name for name, count in class_counts if count < _SHOT_COUNT + _QUERY_COUNT]
        if small_classes and split.name != "train":
            notes.append(
                f"Too few {split.name} images for {_SHOT_COUNT} shots and {_QUERY_COUNT} queries: "
                f"{format_truncated_list(small_classes)}."
            )
    return notes
