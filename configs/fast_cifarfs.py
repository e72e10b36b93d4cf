"""Our own recipe for a laptop: BFAU's losses on a slim ResNet-12, with Muon and one labelled rotation per pair.

    fsljax train --config=fast_cifarfs

Its accuracy and time are in docs/results.md.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config() -> ConfigDict:
    config = recipes.apply_short_schedule(recipes.make_bfau_config("cifar_fs"))
    # Few checkpoints: among similar ones, validation noise would decide the selection.
    config.update(epochs=10, batch=40, checkpoints=5)
    config.model.update(backbone="resnet12_slim", scale=16.0)
    config.bfau.update(fa=0.5, kd=0.5)
    config.eval.update(val_pictures=100)
    return config
