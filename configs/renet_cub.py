"""RENet on CUB, in FEAT's split, cropped to the boxes, by its authors' recipe.

    fsljax train --config=renet_cub [--config.shot=5]

Not run.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config(shot: int = 1) -> ConfigDict:
    return recipes.make_renet_config("cub_feat", shot)
