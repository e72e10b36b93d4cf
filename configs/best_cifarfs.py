"""Our own recipe for accuracy: BFAU's losses with more weight decay, cosine decay, and shifts instead of zooms.

    fsljax train --config=best_cifarfs

Not run.
"""

from ml_collections import ConfigDict

from fsljax.config import recipes


def get_config() -> ConfigDict:
    config = recipes.make_bfau_base_config("cifar_fs")
    config.update(epochs=25, paper="")
    config.optimizer.update(schedule="cosine", warmup=0.03, weight_decay=2e-3)
    config.bfau.update(kd=2.0, ssl=2.0)
    config.augment.update(crop="padded", jitter=0.4)
    return config
