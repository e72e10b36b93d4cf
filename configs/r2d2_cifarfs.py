"""R2D2 on Conv-4.

    fsljax train --config=r2d2_cifarfs

Its accuracy and time are in docs/results.md.
"""

from ml_collections import ConfigDict

from fsljax.config import classic


def get_config() -> ConfigDict:
    config = classic.make_episodic_config("r2d2", epochs=10, shot=2, way=20, queries=3)
    config.model.backbone = "conv4_joined"
    return config
