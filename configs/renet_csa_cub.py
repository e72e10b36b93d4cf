"""RENet with CSA on CUB, in FEAT's split, cropped to the boxes.

    fsljax train --config=renet_csa_cub [--config.shot=5]

Not run.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config(shot: int = 1) -> ConfigDict:
    return recipes.make_cross_attention_config("cub_feat", "csa", shot)
