"""The papers' ablation tables, as changes to any config of the same paper."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from fsljax.config import checks, recipes, schema
from fsljax.config.files import copy_config, override_config
from fsljax.errors import UserError, get_entry
from fsljax.training.run import train


class Row(NamedTuple):
    overrides: dict[str, Any]
    dependency: tuple[str, str] | None = None  # a field, and the earlier row whose work directory goes into it


def _select_losses(*terms: str) -> dict[str, Any]:
    """Set the weights of the other terms to 0. Without `terms`, there are no views for `ce` to label either."""
    dropped = {f"bfau.{name}": 0.0 for name in ("fa", "kd", "ssl") if name not in terms}
    return dropped if terms else dropped | {"bfau.ce_on_views": False}


def _select_soft_labels(**fields: Any) -> dict[str, Any]:
    return {"method": "soft_labels"} | {f"soft_labels.{key}": value for key, value in fields.items()}


_EQUATION_7 = Row(_select_losses() | {"bfau.ce": 0.5, "bfau.kd": 0.5, "bfau.extra_views": 0})
_SUBSETS = [subset for size in range(4) for subset in itertools.combinations(("fa", "kd", "ssl"), size)]

TABLES: dict[str, dict[str, Row]] = {
    "III": {
        "ce": Row(_select_losses() | {"model.head": "linear"}),
        "proxy": Row(_select_losses()),
        "equation7": _EQUATION_7,
        "equation11": Row(_select_losses("fa", "kd", "ssl")),
    },
    "IV": {"+".join(("ce", *subset)): Row(_select_losses(*subset)) for subset in _SUBSETS},
    "V": {
        "label_smoothing": Row(_select_soft_labels(source="uniform", weight=0.1)),
        "tf_kd": Row(_select_soft_labels(source="tf_kd", weight=0.1, temperature=20.0)),
        "teacher": Row(_select_losses()),
        "two_stage": Row(
            _select_soft_labels(source="teacher", weight=0.5, temperature=4.0), ("soft_labels.teacher", "teacher")
        ),
        "equation7": _EQUATION_7,
    },
    "VI": {kind: Row({"bfau.views": kind}) for kind in ("crop", "jigsaw", "rotation")},
    "VII": {"scratch": Row({}), "moco": Row({"method": "moco"}), "pretrained": Row({}, ("init", "moco"))},
    "2": {
        "r12_proto": Row({"renet.scr": False, "renet.cca": False, "renet.cross": "none"}),
        **{variant: Row({"renet.cross": variant}) for variant in ("none", "unscaled", "csa", "caa")},
    },
}


def _make_row_config(row: Row, config: ConfigDict) -> ConfigDict:
    row_config = override_config(copy_config(config), row.overrides)
    return recipes.apply_moco_settings(row_config) if row_config.method == "moco" else row_config


def run_table(table: str, config: ConfigDict, seeds: Sequence[int], directory: Path) -> list[Path]:
    """Train every row at every seed. Finished runs are skipped, and an interrupted one resumes."""
    rows = get_entry("table", table, TABLES)
    # A plugin's method may extend a built-in one, so the test is whether it reads the fields that the table varies.
    key, example = ("renet.cross", "renet_caa_cifarfs") if table == "2" else ("bfau.kd", "bfau_cifarfs")
    if key not in schema.get_active_fields(config):
        raise UserError(f"Table {table} needs a config whose method reads {key}, such as {example}.")
    row_configs = {name: _make_row_config(row, config) for name, row in rows.items()}
    # An explicit field is rejected only if no row reads it.
    explicit_keys = checks.get_explicit_keys(config)
    ignored_keys = explicit_keys.intersection(*map(checks.get_ignored_keys, row_configs.values()))
    workdirs = []
    for seed, (name, row) in itertools.product(seeds, rows.items()):
        row_config = copy_config(row_configs[name])
        checks.set_explicit_keys(row_config, explicit_keys - checks.get_ignored_keys(row_config) | ignored_keys)
        row_config.update(seed=seed, name=f"{config.name} {table}/{name}", paper=f"{table}/{name}")
        if row.dependency:
            override_config(row_config, {row.dependency[0]: str(directory / row.dependency[1] / f"seed{seed}")})
        workdirs.append(directory / name / f"seed{seed}")
        train(row_config, workdirs[-1])
    return workdirs
