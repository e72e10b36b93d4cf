"""RENet on CIFAR-FS, scaled down for two CPU cores.

    fsljax train --config=renet_cifarfs_cpu

Its accuracy and time are in docs/results.md.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config(shot: int = 1) -> ConfigDict:
    return recipes.make_renet_cpu_config("none", shot)
