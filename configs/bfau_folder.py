"""BFAU on your own class directories or CSV list. Episodes shrink to what your classes can fill.

fsljax train --config=bfau_folder --data=PATH
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config() -> ConfigDict:
    config = recipes.apply_short_schedule(recipes.make_bfau_config("mini_imagenet"))
    config.update(data="", epochs=30)
    config.store.benchmark = ""
    config.augment.update(crop="resized", min_area=0.3)
    config.eval.update(shrink=True, episodes=2000)
    return config
