"""A whole run: check, train, tune, test, and write the results to the work directory."""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

import fsljax
from fsljax import console, devices, files
from fsljax.backbones.pixels import Pixels
from fsljax.config import checks, recipes
from fsljax.config.files import copy_config, load_config, override_config
from fsljax.datasets.listing import DataOptions
from fsljax.datasets.sources import open_data, resolve_data
from fsljax.datasets.store import Store
from fsljax.datasets.tasks import TASK_DIMENSIONS
from fsljax.errors import UserError
from fsljax.evaluation import leaks, protocol, scoring
from fsljax.evaluation.evaluate import evaluate
from fsljax.evaluation.features import get_split_features
from fsljax.evaluation.tune import get_tuning_budget, tune
from fsljax.loading import load, select_network_variables
from fsljax.methods import METHODS
from fsljax.methods.base import Method, TrainingContext
from fsljax.model import Model, Provenance
from fsljax.network import Network, Variables
from fsljax.serialization import model_file, run_directory, run_sources
from fsljax.training import init, loop, plan

# Tuning gets this fraction of training's arithmetic, where a step costs three forward passes per image.
_TUNING_FRACTION = 0.04

ModelLoader = Callable[[str], Model]


def get_default_workdir(config: ConfigDict) -> Path:
    return Path("runs") / config.name


def train(config: ConfigDict | files.PathLike, workdir: files.PathLike | None = None) -> dict[str, Any]:
    """Train a model, tune it on the validation classes, and evaluate it on the test classes.

    An interrupted run resumes from its latest checkpoint. A finished run only returns its results.

    Args:
        config: A config, or anything that `load_config` takes.
        workdir: The directory for the run's files. The default is `runs/NAME`.

    Returns:
        The content of `results.json`.
    """
    config = copy_config(config if isinstance(config, ConfigDict) else load_config(config))
    directory = files.resolve_path(workdir or get_default_workdir(config))
    record = run_directory.read_record(directory) if (directory / run_directory.CONFIG).exists() else None
    pretraining = _configure_pretraining(config) if config.pretrain and not config.init else None
    if pretraining:
        config.init = f"{directory}{run_sources.PRETRAIN_SUFFIX}"
    if record is None:
        run_directory.check_unoccupied(directory)
        if pretraining:
            train(pretraining, config.init)
    load_model = functools.cache(load)
    init_defaults = _apply_init(config, record, load_model)
    checks.check_config(config)
    config.data = resolve_data(config.data)
    store = open_data(config.data, DataOptions(**config.store)).with_all_splits()
    run_directory.check_same_run(directory, config, store.fingerprint)
    if (directory / run_directory.RESULTS).exists():
        console.log_info(f"The run in {directory} has finished.")
        return run_directory.read_results(directory)

    if pretraining and record:  # only once the run is known to be this one; a no-op unless it was deleted
        train(pretraining, config.init)
    for note in store.record["notes"]:
        console.log_info(note)
    context, untrained_model = _prepare_training(config, store, load_model)
    validate = _make_validator(config, store, untrained_model)
    run_record = {
        "model": model_file.describe_model(untrained_model),
        "init_defaults": init_defaults,
        "sources": run_sources.get_sources(record) if record else run_sources.identify_sources(config),
    }
    execution_plan = plan.make_plan(context, METHODS[config.method])

    with run_directory.lock_run_directory(directory, config, run_record):
        hardware = devices.describe_devices()
        console.log_info(f"Training {config.name} on {store.record['form']} with {hardware}, in {directory}")
        init_variables = load_model(config.init).variables if config.init else None
        best, seconds = loop.run_training_loop(context, execution_plan, directory, init_variables, validate)
        model = dataclasses.replace(untrained_model, variables=select_network_variables(best.variables))
        results = _tune_and_test(config, store, execution_plan.method, model, directory)
        results["seconds"]["training"] = seconds
        results.update(best_step=best.step, val_accuracy=best.accuracy, hardware=hardware)
        if devices.is_main_process():
            from fsljax.plots import curves, save_figure  # matplotlib would delay the first step

            save_figure(curves.plot_curves(directory), directory / run_directory.CURVES)
            files.write_json(directory / run_directory.RESULTS, results)
    return results


def _configure_pretraining(config: ConfigDict) -> ConfigDict:
    """Load `config.pretrain`, with its own optimizer fields and the other fields that the user set."""
    checks.check_config(config)
    pretraining = load_config(config.pretrain)
    explicit_keys = checks.get_explicit_keys(config) | {"data"}
    shared_keys = explicit_keys & checks.get_active_values(pretraining).keys()
    shared_values = {key: config[key] for key in shared_keys if not key.startswith(("optimizer.", "pretrain"))}
    return override_config(pretraining, shared_values)


def _apply_init(config: ConfigDict, record: dict[str, Any] | None, load_model: ModelLoader) -> dict[str, Any]:
    """Apply the defaults that `config.init` supplies, and return them. `record` is that of an existing run."""
    if not config.init or (record and config.init != record["config"]["init"]):
        return {}
    if record:
        defaults, backbone = init.get_stored_init_defaults(record, load_model), run_directory.read_backbone(record)
    else:
        defaults, backbone = init.get_init_defaults(load_model(config.init)), load_model(config.init).network.encoder
    init.apply_init_defaults(config, defaults, backbone)
    return defaults


def _prepare_training(config: ConfigDict, store: Store, load_model: ModelLoader) -> tuple[TrainingContext, Model]:
    """Return the context, and the model without weights. The test episodes are checked now, before training."""
    teacher_name = checks.get_active_values(config).get("soft_labels.teacher")
    init_model = load_model(config.init) if config.init else None
    teacher = load_model(teacher_name) if teacher_name else None
    split = store.split("train")
    context = TrainingContext(
        config,
        split.thinned(config.base_pictures) if config.base_pictures else split,
        recipes.get_preprocessing(config),
        teacher=(teacher.network, teacher.variables) if teacher else None,
        pretrained=init_model.network.encoder if init_model else None,
    )
    episodes = {key: config.eval[key] for key in (*TASK_DIMENSIONS, "episodes", "shrink")}
    provenance = Provenance(
        config.data, config.store.to_dict(), store.fingerprint, episodes=episodes, dtype=config.model.dtype
    )
    model = Model(METHODS[config.method](context).network, {}, context.preprocessing, provenance)
    model = leaks.record_seen_data(model, "trained", store, split)
    model = leaks.record_seen_data(model, "tuned", store, store.split("val"))
    for source_model in filter(None, (init_model, teacher)):
        model = leaks.inherit_seen_data(model, source_model)
    if teacher:
        _check_teacher(model, teacher)
    test_split, _ = leaks.get_unseen_split(model, store, "test")
    protocol.plan_tasks(
        test_split, config.eval.way, config.eval.shots, config.eval.queries, 0.0, _get_shrinkable(config)
    )
    return context, model


def _get_shrinkable(config: ConfigDict) -> tuple[str, ...]:
    return TASK_DIMENSIONS if config.eval.shrink else ()


def _check_teacher(model: Model, teacher: Model) -> None:
    has_same_data = teacher.provenance.fingerprint == model.provenance.fingerprint
    if not (teacher.network.has_class_logits and has_same_data and teacher.preprocessing == model.preprocessing):
        raise UserError("The teacher must be trained with labels on the same data, at the same size and normalisation.")


def _make_validator(config: ConfigDict, store: Store, untrained_model: Model) -> Callable[[Variables], float]:
    """Return the accuracy function that selects the checkpoint. Its episodes are checked now, before training."""
    settings = config.eval
    split, _ = leaks.get_unseen_split(untrained_model, store, "val")
    split = split.thinned(max(settings.val_pictures, config.shot + settings.queries))
    (task,), split = protocol.plan_tasks(
        split, settings.way, [config.shot], settings.queries, 0.0, _get_shrinkable(config)
    )

    def validate(variables: Variables) -> float:
        model = dataclasses.replace(untrained_model, variables=select_network_variables(variables))
        resolved = model.resolve_classifier(model.default_classifier)
        features = get_split_features(model, resolved.features, split)
        accuracies = scoring.compute_accuracies(
            resolved.classifier, features, split.counts, task, settings.val_episodes, 0
        )
        return float(accuracies.mean())

    return validate


def _tune_and_test(config: ConfigDict, store: Store, method: Method, model: Model, workdir: Path) -> dict[str, Any]:
    start_time = time.monotonic()
    if config.eval.tune:
        console.log_info("Tuning the feature transform on the validation split")
        forward_passes = _TUNING_FRACTION * 3 * method.images_per_step * method.steps_per_epoch * config.epochs
        model = tune(model, store, **get_tuning_budget(forward_passes, len(store.split("val").classes)))
    tuning_seconds = time.monotonic() - start_time
    if devices.is_main_process():
        model_file.save_model(model, workdir)
    console.log_info("Testing the best checkpoint")
    results = {**files.make_format_header("run"), **evaluate(model, store)}
    if config.eval.pixel_baseline:
        pixel_model = Model(Network(Pixels()), {}, model.preprocessing, model.provenance)
        results["pixel_baseline"] = evaluate(pixel_model, store)["results"]
    return {
        **results,
        "readout": model_file.describe_tuning(model),
        "seconds": {"tuning": tuning_seconds},
        "jax": jax.__version__,
        "fsljax": fsljax.__version__,
    }
