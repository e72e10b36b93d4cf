"""Which runs `report` pools as seeds of one experiment."""

import json
import shutil
from pathlib import Path

import pytest

from fsljax.reporting.report import report

TEMPLATE = Path(__file__).parents[1].joinpath("formats") / "3" / "run"


def write_run(directory, seed, source="", field="init", epochs=10):
    """A finished format 3 run, whose sources are identified by reading them."""
    record = json.loads((TEMPLATE / "config.json").read_text())
    record["config"] |= {"seed": seed, "epochs": epochs}
    if field == "init":
        record["config"]["init"] = str(source)
    else:
        record["config"]["method"] = "soft_labels"
        record["config"]["soft_labels"] |= {"source": "teacher", "teacher": str(source)}
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(record))
    shutil.copy(TEMPLATE / "results.json", directory)
    return directory


def get_seeds_by_name(directory):
    return {row["name"]: row["seeds"] for row in report([directory])}


@pytest.mark.parametrize("field", ["init", "soft_labels.teacher"])
@pytest.mark.parametrize(
    ("source_settings", "is_pooled"),
    [
        ([(7, 10), (7, 10)], True),
        ([(0, 10), (1, 10)], True),
        ([(0, 10), (1, 20)], False),
        ([(5, 10), (6, 10)], False),
    ],
    ids=["copies of one source", "a source per seed", "different configs", "unrelated seeds"],
)
def test_runs_are_pooled_by_their_sources(source_settings, is_pooled, field, tmp_path):
    for seed, (source_seed, epochs) in enumerate(source_settings):
        source = write_run(tmp_path / f"source{seed}", source_seed, epochs=epochs)
        write_run(tmp_path / "runs" / str(seed), seed, source, field)
    separate = {f"quickstart {field}={tmp_path}/source{seed}": [seed] for seed in (0, 1)}
    assert get_seeds_by_name(tmp_path / "runs") == ({"quickstart": [0, 1]} if is_pooled else separate)


def test_grid_of_sources_and_seeds_has_a_row_per_source(tmp_path):
    for source_seed in (0, 1):
        source = write_run(tmp_path / f"source{source_seed}", source_seed)
        for seed in (0, 1):
            write_run(tmp_path / "runs" / f"{source_seed}-{seed}", seed, source)
    assert list(get_seeds_by_name(tmp_path / "runs").values()) == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("names", "expected_seeds"),
    [
        (["facebook/dinov2-small", "facebook/dinov2-base", "facebook/dinov2-small"], [[0, 2], [1]]),
        (["moved/moco/seed0", "moved/moco/seed1", "moved/other/seed2"], [[0, 1], [2]]),
    ],
    ids=["hub", "moved table"],
)
def test_sources_that_are_not_on_disk_are_compared_by_name(names, expected_seeds, tmp_path):
    for seed, name in enumerate(names):
        write_run(tmp_path / str(seed), seed, name)
    assert list(get_seeds_by_name(tmp_path).values()) == expected_seeds
