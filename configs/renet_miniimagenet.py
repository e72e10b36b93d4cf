"""RENet on miniImageNet, by its authors' recipe.

    fsljax train --config=renet_miniimagenet --data=PATH [--config.shot=5]

Not run.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config(shot: int = 1) -> ConfigDict:
    return recipes.make_renet_config("mini_imagenet", shot)
