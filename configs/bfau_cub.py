"""BFAU on CUB, in the split of "A Closer Look", uncropped.

    fsljax train --config=bfau_cub [--config.as_printed=True]

Not run.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config(as_printed: bool = False) -> ConfigDict:
    return recipes.make_bfau_config("cub_closer_look", as_printed)
