"""The papers' ablation tables: their rows, their published accuracies, and pooling over seeds."""

import numpy as np
import pytest

import fsljax
from fsljax.config import checks
from fsljax.reporting import published, tables
from fsljax.reporting.report import compute_pooled_interval

pytestmark = pytest.mark.slow


def test_table_rows_are_valid_overrides_with_published_accuracies():
    for table, rows in tables.TABLES.items():
        config_prefix, classifier = ("renet_caa", "attention_transductive") if table == "2" else ("bfau", "prototype")
        for name, row in rows.items():
            checks.check_config(fsljax.load_config(f"{config_prefix}_miniimagenet", row.overrides))
            accuracy = published.get_published_accuracy(
                f"{table}/{name}", "resnet12", "mini_imagenet", classifier, 5, 1
            )
            assert (accuracy is None) == (name in ("teacher", "moco"))
    assert published.get_published_accuracy("caa", "resnet12", "cifar_fs", "attention", 5, 1) is None
    assert published.get_published_accuracy("bfau", "resnet18", "cub_closer_look", "prototype", 5, 5) == 89.72


def test_table_trains_every_seed_and_pools_results(train_arguments, cli, tmp_path, monkeypatch):
    rows = {name: tables.TABLES["V"][name] for name in ("teacher", "two_stage")}
    monkeypatch.setitem(tables.TABLES, "V", rows)
    arguments = [
        "table",
        "V",
        *train_arguments[1:],
        "--config.eval.tune=False",
        "--seeds=0,1",
        "--workdir",
        tmp_path,
        "--json",
    ]
    pooled_rows = cli(*arguments).json["results"]
    assert [(row["name"], row["seeds"]) for row in pooled_rows[::2]] == [
        (f"quickstart V/{name}", [0, 1]) for name in rows
    ]
    seed_accuracies = [
        cli("report", tmp_path / "two_stage" / f"seed{seed}", "--json").json["results"][0]["accuracy"]
        for seed in (0, 1)
    ]
    assert pooled_rows[2]["accuracy"] == pytest.approx(np.mean(seed_accuracies)) and min(seed_accuracies) > 80
    assert cli(*arguments).err.count("has finished") == 4
    assert "V/two_stage" in cli("report", tmp_path).out


def test_pooled_interval_uses_the_t_distribution():
    assert compute_pooled_interval(np.array([70.0, 72.0, 74.0]), 0.0) == pytest.approx(4.303 * 2 / 3**0.5, rel=1e-3)


def test_table_rejects_only_fields_that_no_row_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "train", lambda config, workdir: checks.check_config(config))
    config = fsljax.load_config("quickstart", {"moco.queue": 16, "bfau.kd": 0.5})
    assert len(tables.run_table("VII", config, [0], tmp_path)) == 3
    with pytest.raises(fsljax.UserError, match=r"moco\.queue would have no effect"):
        tables.run_table("III", config, [0], tmp_path)
