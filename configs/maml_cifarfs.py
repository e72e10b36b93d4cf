"""MAML on Conv-4. For first-order MAML, add --config.episodic.first_order=True.

    fsljax train --config=maml_cifarfs

Its accuracy and time are in docs/results.md.
"""

from ml_collections import ConfigDict

from fsljax.config import classic


def get_config() -> ConfigDict:
    config = classic.make_episodic_config("maml", epochs=12, shot=1, way=10, queries=7)
    config.episodic.update(inner_steps=3, inner_rate=0.1)
    config.eval.update(episodes=600, val_episodes=100)
    return config
