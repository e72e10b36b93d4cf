"""FEAT. It trains rfs_cifarfs first, unless --config.init names such a run.

    fsljax train --config=feat_cifarfs

Its accuracy and time are in docs/results.md.
"""

from ml_collections import ConfigDict

from fsljax.config import classic


def get_config() -> ConfigDict:
    return classic.make_rfs_finetuning_config("feat")
