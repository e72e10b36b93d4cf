"""BFAU on 40 images of each CIFAR-FS base class, which a narrow network fits on a CPU as the full one fits them all.

    fsljax train --config=bfau_cifarfs_small
    fsljax table III --config=bfau_cifarfs_small --seeds=0,1

Its accuracy and time are in docs/results.md.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config() -> ConfigDict:
    config = recipes.apply_short_schedule(recipes.make_bfau_config("cifar_fs"))
    config.update(base_pictures=40, epochs=40, batch=16, checkpoints=4)
    config.model.width = 0.2  # 32, 64 and 128 channels fill a CPU's vectors
    config.augment.jitter = 0.0
    config.eval.update(val_pictures=150, tune=False)
    return config
