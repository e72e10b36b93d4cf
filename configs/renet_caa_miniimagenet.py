"""RENet with CAA on miniImageNet.

    fsljax train --config=renet_caa_miniimagenet --data=PATH [--config.shot=5]

Not run.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config(shot: int = 1) -> ConfigDict:
    return recipes.make_cross_attention_config("mini_imagenet", "caa", shot)
