"""RENet with a narrow ResNet-12 on characters, for two CPU cores.

    fsljax train --config=renet_glyphs [--config.shot=5]

Its accuracy and time are in docs/results.md.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config(shot: int = 1) -> ConfigDict:
    return recipes.apply_small_renet_settings(recipes.make_renet_config("cifar_fs", shot))
