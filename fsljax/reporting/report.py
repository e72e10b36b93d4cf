"""One table over finished runs, with seeds pooled."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from fsljax import console, files
from fsljax.config import checks
from fsljax.errors import UserError, format_truncated_list
from fsljax.reporting import published
from fsljax.serialization import run_directory, run_sources


class _Run(NamedTuple):
    directory: Path
    config: dict[str, Any]  # by dotted key
    recipe: dict[str, Any]  # the values that runs must share to be pooled
    source_seeds: dict[str, int | None]
    results: dict[str, Any]


def report(directories: Sequence[files.PathLike]) -> list[dict[str, Any]]:
    """Pool the results of finished runs over seeds.

    Runs on the same data whose configs differ only in the seed share a row. A run that cannot be read, for example
    because its plugin is missing, is named on standard error and skipped.

    Args:
        directories: Work directories, or directories that contain some at any depth.

    Returns:
        The rows of `evaluate`, each with the run's `name`, `seeds`, `data`, and the published accuracy as `paper`.
    """
    runs = []
    for directory in _find_finished_runs(directories):
        try:
            runs.append(_read_run(directory))
        except UserError as error:
            console.log_info(f"Skipped {directory}: {error}")
    if not runs:
        raise UserError("None of the runs can be read.")
    groups = _group_runs(runs)
    first_runs = [group[0] for group in groups]
    return [row for group in groups for row in _pool_results(group, _format_name(group[0], first_runs))]


def _pool_results(group: list[_Run], name: str) -> Iterator[dict[str, Any]]:
    config, data = group[0].config, group[0].results["data"]
    seeds = sorted(run.config["seed"] for run in group)
    reading = None
    if config["method"] == "bfau":
        reading = "as printed" if config["as_printed"] else "our reading"
    for replicates in zip(*(run.results["results"] for run in group), strict=True):
        row = replicates[0]
        accuracies = np.array([replicate["accuracy"] for replicate in replicates])
        paper = published.get_published_accuracy(
            config["paper"], config["model.backbone"], data["benchmark"], row["classifier"], row["way"], row["shot"]
        )
        yield {
            **row,
            "name": name,
            "seeds": seeds,
            "data": data,
            "accuracy": float(accuracies.mean()),
            "ci95": compute_pooled_interval(accuracies, row["ci95"]),
            "paper": paper,
            "reading": reading if paper else None,
        }


def _read_run(directory: Path) -> _Run:
    record = run_directory.read_record(directory)
    sources = run_sources.get_sources(record, (directory,))
    return _Run(
        directory,
        checks.get_values(run_directory.restore_run_config(record)),
        run_sources.get_recipe(record, sources),
        {key: source["seed"] for key, source in sources.items()},
        run_directory.read_results(directory),
    )


def _group_runs(runs: list[_Run]) -> list[list[_Run]]:
    """Group runs that share a recipe and either share their source models or each have one of their own seed."""
    runs_by_recipe: dict[str, list[_Run]] = defaultdict(list)
    for run in runs:
        runs_by_recipe[files.hash_values(run.recipe)].append(run)
    groups: dict[str, dict[int, _Run]] = defaultdict(dict)
    for replicates in runs_by_recipe.values():
        shared_keys = {
            key for run in replicates for key, seed in run.source_seeds.items() if seed != run.config["seed"]
        }
        for run in replicates:
            recipe = run.recipe | {key: (run.recipe[key], run.source_seeds[key]) for key in shared_keys}
            group = groups[files.hash_values(recipe)]
            if run.config["seed"] in group:
                console.log_info(f"Skipped {run.directory}: another run has the same config and seed.")
            group.setdefault(run.config["seed"], run._replace(recipe=recipe))
    return [list(group.values()) for group in groups.values()]


def compute_pooled_interval(accuracies: np.ndarray, episode_interval: float) -> float:
    """Return Student's 95% interval over seeds, combined with that over episodes, which all seeds share."""
    if len(accuracies) == 1:
        return episode_interval
    return float(np.hypot(stats.t.ppf(0.975, len(accuracies) - 1) * stats.sem(accuracies), episode_interval))


def _find_finished_runs(directories: Sequence[files.PathLike]) -> list[Path]:
    workdirs = []
    for directory in directories:
        root = files.resolve_path(directory)
        if not root.is_dir():
            raise UserError(f"There is no directory {directory}. Give work directories, or one that contains some.")
        workdirs += [path.parent for path in sorted(root.rglob(run_directory.CONFIG))]
    finished, unfinished = [], []
    for workdir in dict.fromkeys(workdirs):
        if (workdir / run_directory.RESULTS).exists():
            finished.append(workdir)
        elif (workdir / run_directory.METRICS).exists():
            unfinished.append(str(workdir))
    if unfinished:
        console.log_info(f"Skipped unfinished runs: {format_truncated_list(unfinished)}.")
    if not finished:
        raise UserError(f"Found no finished run in {format_truncated_list(list(map(str, directories)))}.")
    return finished


def _format_name(run: _Run, all_runs: list[_Run]) -> str:
    """Return the config's name, and the values that distinguish `run` from other runs of that name."""
    recipes = [other.recipe for other in all_runs if other.config["name"] == run.config["name"]]
    labels = run.recipe | {key: run.config[key] for key in run_sources.SOURCE_FIELDS}
    distinct_keys = [key for key, value in run.recipe.items() if any(recipe[key] != value for recipe in recipes)]
    return " ".join([run.config["name"], *(f"{key}={labels[key]}" for key in distinct_keys)])
