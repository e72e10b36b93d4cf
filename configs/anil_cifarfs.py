"""ANIL on Conv-4.

    fsljax train --config=anil_cifarfs

Its accuracy and time are in docs/results.md.
"""

from ml_collections import ConfigDict

from fsljax.config import classic


def get_config() -> ConfigDict:
    config = classic.make_episodic_config("anil", epochs=10, shot=1, way=10, queries=7)
    config.episodic.update(inner_rate=0.1)
    return config
