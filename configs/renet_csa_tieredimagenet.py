"""RENet with CSA on tieredImageNet.

    fsljax train --config=renet_csa_tieredimagenet --data=PATH [--config.shot=5]

Not run.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config(shot: int = 1) -> ConfigDict:
    return recipes.make_cross_attention_config("tiered_imagenet", "csa", shot)
