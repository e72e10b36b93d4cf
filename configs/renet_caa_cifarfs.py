"""RENet with CAA on CIFAR-FS.

    fsljax train --config=renet_caa_cifarfs [--config.shot=5]

Not run.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config(shot: int = 1) -> ConfigDict:
    return recipes.make_cross_attention_config("cifar_fs", "caa", shot)
