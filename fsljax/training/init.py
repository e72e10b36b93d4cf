"""What `config.init` brings to a run beside its weights: its backbone, its preprocessing, and a low learning rate."""

import contextlib
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from fsljax import console
from fsljax.backbones import BACKBONES, Backbone, create_backbone
from fsljax.config import checks
from fsljax.config.files import override_config, restore_config
from fsljax.config.schema import get_backbone_fields
from fsljax.errors import UserError
from fsljax.model import Model
from fsljax.serialization import descriptions

_PREPROCESSING_KEYS = ("model.size", "model.test_crop", "model.resample", "model.mean", "model.std")
# The rates that train a network from scratch would destroy pretrained features.
_FINETUNING_DEFAULTS = {
    "optimizer.name": "adamw",
    "optimizer.rate": 3e-3,
    "optimizer.backbone_factor": 0.01,
    "optimizer.weight_decay": 0.01,
    "optimizer.muon_rate": 0.0,
}


def get_init_defaults(init_model: Model) -> dict[str, Any]:
    """Return the config defaults that `init_model` supplies. A run stores them, to apply them again on restart."""
    preprocessing = init_model.preprocessing
    size = preprocessing.size
    values = size, size / preprocessing.resize, preprocessing.resample, preprocessing.mean, preprocessing.std
    defaults: dict[str, Any] = dict(zip(_PREPROCESSING_KEYS, values, strict=True))
    if init_model.provenance.outside_data:
        defaults |= {"model.frozen_blocks": init_model.network.encoder.default_frozen_count, **_FINETUNING_DEFAULTS}
    return defaults


def get_stored_init_defaults(record: dict[str, Any], load_model: Callable[[str], Model]) -> dict[str, Any]:
    """Return the defaults that `init` supplied when the run in `record` started."""
    if record["init_defaults"] is not None:
        return record["init_defaults"]
    if init_name := record["config"]["init"]:
        with contextlib.suppress(UserError):
            return get_init_defaults(load_model(init_name))
    # The init model is gone, so only the values that the run used are known.
    values = checks.get_values(restore_config(record["config"]))
    return {key: values[key] for key in (*_PREPROCESSING_KEYS, *_FINETUNING_DEFAULTS, "model.frozen_blocks")}


def apply_init_defaults(config: ConfigDict, defaults: dict[str, Any], backbone: Backbone) -> None:
    """Set the fields of `config` that the user did not give to `defaults`. `backbone` is the init model's."""
    explicit_keys = checks.get_explicit_keys(config)
    uses_sgd = "optimizer.name" in explicit_keys and config.optimizer.name == "sgd"
    changes = {key: value for key, value in defaults.items() if not (uses_sgd and key in _FINETUNING_DEFAULTS)}
    if not _has_backbone(config, backbone):
        if backbone_keys := explicit_keys & get_backbone_fields().keys():
            raise UserError(
                f"config.init has another backbone than config.{min(backbone_keys)} says. Remove that field."
            )
        changes["model.backbone"] = "init"
    previous_values = checks.get_values(config)
    override_config(config, {key: value for key, value in changes.items() if key not in explicit_keys})
    checks.set_explicit_keys(config, explicit_keys)
    if changed := [
        f"{key}={value}" for key, value in checks.get_values(config).items() if value != previous_values[key]
    ]:
        console.log_info(f"From config.init: {', '.join(changed)}.")


def _has_backbone(config: ConfigDict, backbone: Backbone) -> bool:
    if config.model.backbone not in BACKBONES:
        return False
    configured, actual = (
        descriptions.describe_module(module) | {"frozen": 0, "key_layout": None}  # neither is part of the architecture
        for module in (create_backbone(config), backbone)
    )
    return configured == actual
