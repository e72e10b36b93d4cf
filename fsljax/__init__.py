"""Few-shot image classification in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fsljax.backbones import register_backbone
    from fsljax.classifiers import register_classifier
    from fsljax.config.files import load_config
    from fsljax.datasets.sources import open_data
    from fsljax.errors import UserError
    from fsljax.evaluation.evaluate import evaluate
    from fsljax.evaluation.tune import tune
    from fsljax.fields import Field, Range
    from fsljax.heads import register_head
    from fsljax.loading import load
    from fsljax.methods import register_method
    from fsljax.model import Model
    from fsljax.prediction.estimator import FewShotClassifier
    from fsljax.reporting.report import report
    from fsljax.training.run import train

__version__ = "0.1.0"
__all__ = [
    "FewShotClassifier",
    "Field",
    "Model",
    "Range",
    "UserError",
    "evaluate",
    "load",
    "load_config",
    "open_data",
    "register_backbone",
    "register_classifier",
    "register_head",
    "register_method",
    "report",
    "train",
    "tune",
]

# Imported on first use, so that `fsljax --help` and the decoding workers never import JAX.
_LAZY_IMPORTS = {
    "FewShotClassifier": "prediction.estimator",
    "Field": "fields",
    "Model": "model",
    "Range": "fields",
    "UserError": "errors",
    "evaluate": "evaluation.evaluate",
    "load": "loading",
    "load_config": "config.files",
    "open_data": "datasets.sources",
    "register_backbone": "backbones",
    "register_classifier": "classifiers",
    "register_head": "heads",
    "register_method": "methods",
    "report": "reporting.report",
    "train": "training.run",
    "tune": "evaluation.tune",
}
_PUBLIC_MODULES = ("backbones", "classifiers", "heads", "losses", "methods", "nn", "transforms")


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"fsljax.{name}")
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'fsljax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fsljax.{_LAZY_IMPORTS[name]}"), name)
