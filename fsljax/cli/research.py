"""Commands that train and measure: train, table, report, evaluate, tune."""

import os
import shlex
import sys
from argparse import Namespace
from typing import Any

from fsljax import console, devices, files
from fsljax.cli import printing
from fsljax.cli.data import get_store_overrides
from fsljax.config.files import load_config
from fsljax.datasets.store import Store
from fsljax.errors import UserError
from fsljax.evaluation import evaluate as evaluating
from fsljax.evaluation import protocol
from fsljax.evaluation import tune as tuning
from fsljax.loading import load
from fsljax.model import Model
from fsljax.serialization import model_file


def _initialize_distributed(args: Namespace) -> None:
    cluster_options = args.coordinator, args.processes, args.process_id
    if cluster_options.count(None) not in (0, 3):
        raise UserError("--coordinator, --processes and --process-id go together. Give all three.")
    if args.distributed or args.coordinator:
        # The libraries that connect the hosts log to standard output, which is for results.
        sys.stdout = os.fdopen(os.dup(1), "w", errors="backslashreplace")
        os.dup2(2, 1)
        devices.initialize_distributed(*cluster_options)


def _load_config(args: Namespace) -> Any:
    return load_config(args.config, {**args.overrides, **({"data": args.data} if args.data is not None else {})})


def _print_results(args: Namespace, results: dict[str, Any]) -> None:
    if devices.is_main_process():
        (printing.print_json if args.json else printing.print_results)(results)


def train(args: Namespace) -> None:
    from fsljax.training import run

    _initialize_distributed(args)
    config = _load_config(args)
    workdir = args.workdir or str(run.get_default_workdir(config))
    _print_results(args, run.train(config, workdir))
    if devices.is_main_process() and not args.json:
        command = f"{console.get_program_name()} evaluate --model={shlex.quote(workdir)}"
        print(f"\nNext, compare classifiers:\n  {command} --classifier=prototype,ridge_regression,soft_kmeans")


def table(args: Namespace) -> None:
    from fsljax.reporting.tables import run_table

    _initialize_distributed(args)
    config = _load_config(args)
    directory = files.resolve_path(args.workdir or f"runs/{config.name}_table_{args.table}")
    workdirs = run_table(args.table, config, args.seeds, directory)
    if devices.is_main_process():
        report(Namespace(workdirs=workdirs, json=args.json))


def report(args: Namespace) -> None:
    from fsljax.reporting.report import report as pool_runs

    rows = pool_runs(args.workdirs)
    if args.json:
        printing.print_json({"results": rows})
    else:
        printing.print_report(rows)


def evaluate(args: Namespace) -> None:
    _initialize_distributed(args)
    model = load(args.model).at(args.size, args.precision or "auto")
    for name in args.classifier or ():
        model.resolve_classifier(name)  # a mistyped name should not wait for the data
    settings = {
        name: getattr(args, name) for name in ("split", "way", "queries", "episodes", "features", "imbalance", "seed")
    }
    store = protocol.open_model_data(model.provenance, args.data, **get_store_overrides(args))
    _print_results(args, evaluating.evaluate(model, store, shots=args.shot, classifiers=args.classifier, **settings))


def tune(args: Namespace) -> None:
    model, model_directory = load(args.model), files.resolve_path(args.model)
    directory = files.resolve_path(args.out) if args.out else model_directory
    if not args.out and not (model_directory / model_file.FILE_NAME).is_file():
        raise UserError(f"{args.model} is a pretrained model or an unfinished run. Give --out=DIR for the tuned copy.")
    if args.out and not (directory == model_directory and (model_directory / model_file.FILE_NAME).is_file()):
        model_file.check_model_directory(directory, model)
    store = protocol.open_model_data(model.provenance, args.data, **get_store_overrides(args))
    if not args.out and model.feature_transform and not _is_tuned_on(model, store):
        raise UserError(
            f"{args.model} is tuned for other data, and tuning for this data may lower its accuracy there. Nothing was "
            "changed. Give --out=DIR for a copy that is tuned for this data."
        )
    result = tuning.search_feature_transform(model, store, args.pictures)
    backup_directory, has_model = None, (directory / model_file.FILE_NAME).is_file()
    if directory != model_directory or result.model.feature_transform is not model.feature_transform:
        backup_directory = model_file.back_up_model(directory) if has_model else None
        model_file.save_model(result.model, directory)
    settings = model_file.describe_tuning(result.model)
    assert settings
    if args.json:
        figures = {name: getattr(result, name) for name in ("before", "after", "found", "chance", "changed")}
        printing.print_json(
            {
                "readout": settings,
                "model": str(directory),
                **figures,
                "earlier": backup_directory and str(backup_directory),
            }
        )
        return
    printing.print_feature_transform(settings)
    print(
        f"\nValidation accuracy, the mean over 1 and 5 shots: {result.before:.1f}% before, {result.after:.1f}% after."
    )
    if not result.changed:
        print(
            f"The best feature transform scored {result.found:.1f}%, but only a gain above {result.chance:.1f} points "
            "is significant on these images, so the model's own is unchanged."
        )
    print(
        f"The model is in {directory}."
        + (f" The one that it replaces is in {backup_directory}." if backup_directory else "")
    )


def _is_tuned_on(model: Model, store: Store) -> bool:
    classes = set(store.get_class_ids(store.with_all_splits().split("val")))
    return protocol.is_training_data(model.provenance, store) or classes <= set(model.provenance.tuned_classes)
