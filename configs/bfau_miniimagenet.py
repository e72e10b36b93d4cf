"""BFAU on miniImageNet, on the paper's schedule.

    fsljax train --config=bfau_miniimagenet --data=PATH [--config.as_printed=True]

Not run.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config(as_printed: bool = False) -> ConfigDict:
    return recipes.make_bfau_config("mini_imagenet", as_printed)
