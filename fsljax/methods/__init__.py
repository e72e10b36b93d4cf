"""Training methods, one per file. A method combines a sampler, a head and losses."""

from collections.abc import Mapping

from fsljax.fields import Field
from fsljax.methods import bfau, dense_episodes, episodic, moco, renet, soft_labels
from fsljax.methods.base import Batch, Method, MethodBuilder, StepOutput, TrainingContext
from fsljax.registry import Registry

__all__ = ["Batch", "Method", "StepOutput", "TrainingContext"]

METHODS = Registry[MethodBuilder]("method")


def register_method(name: str, build: MethodBuilder, fields: Mapping[str, Field] | None = None) -> None:
    """Make a training method available as `config.method`.

    Args:
        name: What `config.method` takes.
        build: A function from a `TrainingContext` to a `Method`. It may be called several times in a run.
        fields: The config fields that it reads, by dotted key, apart from those of every run. A method that extends a
            built-in one includes that module's `FIELDS`.
    """
    METHODS.register(name, build, fields)


register_method("bfau", bfau.build_method, bfau.FIELDS)
register_method("soft_labels", soft_labels.build_method, soft_labels.FIELDS)
register_method("moco", moco.build_method, moco.FIELDS)
register_method("episodic", episodic.build_method, episodic.FIELDS)
register_method("renet", renet.build_method, renet.FIELDS)
register_method("dense_episodes", dense_episodes.build_method, dense_episodes.FIELDS)
