"""BFAU on CIFAR-FS, scaled down for two CPU cores.

    fsljax train --config=bfau_cifarfs_cpu

Its accuracy and time are in docs/results.md.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config() -> ConfigDict:
    config = recipes.apply_short_schedule(recipes.make_bfau_config("cifar_fs"))
    config.update(epochs=2, batch=16, checkpoints=6)
    config.model.width = 0.125
    config.eval.val_pictures = 100
    return config
