"""RENet on CIFAR-FS, by its authors' recipe.

    fsljax train --config=renet_cifarfs [--config.shot=5]

Not run.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config(shot: int = 1) -> ConfigDict:
    return recipes.make_renet_config("cifar_fs", shot)
