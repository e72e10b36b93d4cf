"""BFAU with a narrow ResNet-12 on characters from matplotlib's fonts. It needs no download.

    fsljax train --config=quickstart

Its accuracy and time are in docs/results.md.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config() -> ConfigDict:
    config = recipes.apply_glyph_settings(recipes.apply_short_schedule(recipes.make_bfau_base_config("cifar_fs")))
    config.update(epochs=3, batch=16)
    return config
