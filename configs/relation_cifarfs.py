"""The Relation Network on Conv-4.

    fsljax train --config=relation_cifarfs

Its accuracy and time are in docs/results.md.
"""

from ml_collections import ConfigDict

from fsljax.config import classic


def get_config() -> ConfigDict:
    config = classic.make_episodic_config("relation", epochs=8, shot=1, way=10, queries=5)
    config.model.backbone = "conv4_unpooled"
    return config
