"""RENet on tieredImageNet, by its authors' recipe.

    fsljax train --config=renet_tieredimagenet --data=PATH [--config.shot=5]

Not run.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config(shot: int = 1) -> ConfigDict:
    return recipes.make_renet_config("tiered_imagenet", shot)
