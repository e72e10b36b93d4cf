"""BFAU on CIFAR-FS, on the paper's schedule.

    fsljax train --config=bfau_cifarfs [--config.as_printed=True]

Not run.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config(as_printed: bool = False) -> ConfigDict:
    return recipes.make_bfau_config("cifar_fs", as_printed)
