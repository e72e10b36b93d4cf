"""MoCo v2 pre-training on the base classes of CIFAR-FS. Start another run from it with --config.init.

    fsljax train --config=moco_cifarfs

Not run.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config() -> ConfigDict:
    return recipes.apply_moco_settings(recipes.make_bfau_base_config("cifar_fs"))
