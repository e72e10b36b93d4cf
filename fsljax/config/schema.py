"""Every field of a config: those of the run itself, and those that its components declare."""

from collections.abc import Iterator
from typing import Any

from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from fsljax.backbones import BACKBONES
from fsljax.datasets.listing import DataOptions
from fsljax.errors import UserError
from fsljax.fields import AUTO_YES_NO, COUNT, FRACTION, POSITIVE, Field, Fields, OnlyIf, Range, get_declared_fields
from fsljax.heads import HEADS
from fsljax.methods import METHODS
from fsljax.registry import Registry
from fsljax.transforms.augment import Augmentation
from fsljax.transforms.preprocess import IMAGENET

REGISTRIES: tuple[Registry[Any], ...] = (BACKBONES, HEADS, METHODS)

_IF_STEP_SCHEDULE = OnlyIf("optimizer.schedule", ("steps",))
_OPTIMIZER_FIELDS = {
    "optimizer.name": Field("sgd", ("sgd", "adamw")),
    "optimizer.rate": Field(0.05),
    "optimizer.backbone_factor": Field(1.0),  # the backbone learns at this multiple of its rate
    "optimizer.momentum": Field(0.9, FRACTION),
    "optimizer.nesterov": Field(False, only_if=OnlyIf("optimizer.name", ("sgd",))),
    "optimizer.weight_decay": Field(5e-4),
    "optimizer.clip": Field(0.0),  # the largest gradient norm; 0 for no limit
    "optimizer.schedule": Field("steps", ("steps", "cosine", "linear")),
    # These are fractions of the run, so that fewer epochs keep the schedule's shape.
    "optimizer.warmup": Field(0.0, Range(0, 0.9999)),
    "optimizer.milestones": Field((40 / 60, 50 / 60), FRACTION, _IF_STEP_SCHEDULE),
    "optimizer.factors": Field((0.1, 0.1), only_if=_IF_STEP_SCHEDULE),
    "optimizer.muon_rate": Field(0.0),  # above 0, Muon trains the backbone's inner 3x3 kernels and matrices
    "optimizer.muon_decay": Field(0.05, only_if=OnlyIf("optimizer.muon_rate")),
}
_RUN_FIELDS = {
    "name": Field("run"),  # a config file's name, and that of its default work directory
    "paper": Field(""),  # the published row that `fsljax report` shows beside this run
    "as_printed": Field(False),  # BFAU's losses are the paper's equations; an argument of its configs
    "seed": Field(0, Range(0, 2**32 - 1)),
    "method": Field("bfau", METHODS),
    "data": Field(""),
    "stream": Field("auto", AUTO_YES_NO),  # keep the images off the device; "auto" if they do not fit
    "init": Field(""),  # a MODEL whose backbone starts this run
    "pretrain": Field(""),  # without `init`, this config is trained first, and starts this run
    "base_pictures": Field(0),  # train on at most this many images of each base class; 0 for all
    "epochs": Field(60, COUNT),
    "shot": Field(1, COUNT),  # of training episodes, and of the validation that selects the checkpoint
    "checkpoints": Field(10, COUNT),
    "model.frozen_blocks": Field(0),
    "model.size": Field(84, Range(16, 1024)),
    "model.start_fraction": Field(0.0, FRACTION),  # of the steps, which train at `start_size` before `size`
    "model.start_size": Field(32, Range(16, 1024), OnlyIf("model.start_fraction")),
    "model.test_crop": Field(1.0, Range(0.01, 1)),  # the central fraction of a resized test image
    "model.resample": Field("bilinear", ("bilinear", "bicubic")),  # the filter for resizing
    "model.mean": Field(IMAGENET[0]),
    "model.std": Field(IMAGENET[1], POSITIVE),
    "model.dtype": Field("auto", ("auto", "float32", "bfloat16")),
    "model.recompute": Field("auto", AUTO_YES_NO),
    "eval.way": Field(5),
    "eval.shots": Field((1, 5)),
    "eval.queries": Field(15),
    "eval.episodes": Field(10_000, COUNT),
    "eval.shrink": Field(False),  # make episodes smaller when the data cannot fill them, instead of raising an error
    "eval.val_episodes": Field(1000, COUNT),
    "eval.val_pictures": Field(600, Range(2)),  # per class
    "eval.tune": Field(True),
    "eval.pixel_baseline": Field(False),
    **get_declared_fields(DataOptions, "store."),
    **get_declared_fields(Augmentation, "augment."),
    **_OPTIMIZER_FIELDS,
}
PRINTED_BFAU = {"bfau.sum_terms": True, "bfau.fa_features": "raw", "bfau.ce_on_views": False}
_BACKBONE_FIELD = {"model.backbone": Field("resnet12", BACKBONES)}


class Config(ConfigDict):
    """A config that keeps its recipe's values in the attribute `recipe`, to distinguish them from the user's."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        object.__setattr__(self, "recipe", state.get("recipe"))  # as an attribute, and not as a field


def get_default_config() -> ConfigDict:
    """Return a config with the default of every field, including those of loaded plugins. They describe BFAU."""
    return Config(unflatten_dict({key: field.default for key, field in get_all_fields().items()}, sep=".")).lock()


def get_backbone_fields() -> Fields:
    """Return the fields that determine a backbone's architecture."""
    return _BACKBONE_FIELD | {
        key: field for name in BACKBONES for key, field in BACKBONES.get_entry(name).fields.items()
    }


def get_all_fields(include_plugins: bool = True) -> Fields:
    """Return the fields of the run and of every registered component."""
    fields = _RUN_FIELDS | _BACKBONE_FIELD
    for registry in REGISTRIES:
        for name in registry:
            entry = registry.get_entry(name)
            if entry.plugin and not include_plugins:
                continue
            for key, field in entry.fields.items():
                # Components may share a field, but a plugin must not change the default of another component.
                if fields.setdefault(key, field).default != field.default:
                    raise UserError(
                        f"Two components declare the config field {key} with different defaults, "
                        f"{fields[key].default!r} and {field.default!r}. One of them is the {registry.kind} {name}. "
                        "Rename the plugin's field, or set the value in a config."
                    )
    return fields


def get_active_fields(config: ConfigDict) -> Fields:
    """Return the fields of the run and of the components that `config` selects."""
    fields = _get_root_fields(config)
    for registry, name in iterate_components(config):
        fields |= registry.get_entry(name).fields
    return fields


def iterate_components(config: ConfigDict, fields: Fields | None = None) -> Iterator[tuple[Registry[Any], str]]:
    """Yield the registry and name of each selected component. A component's fields may select further ones."""
    for key, field in (_get_root_fields(config) if fields is None else fields).items():
        if isinstance(field.limits, Registry) and config[key] in field.limits:
            yield field.limits, config[key]
            yield from iterate_components(config, field.limits.get_entry(config[key]).fields)


def _get_root_fields(config: ConfigDict) -> Fields:
    """With `config.init`, the backbone is that model's."""
    return _RUN_FIELDS | ({} if config.init else _BACKBONE_FIELD)
