"""Prototypical Networks on Conv-4.

    fsljax train --config=protonet_cifarfs

Its accuracy and time are in docs/results.md.
"""

from ml_collections import ConfigDict

from fsljax.config import classic


def get_config() -> ConfigDict:
    return classic.make_episodic_config("protonet", epochs=10, shot=2, way=20, queries=3)
