"""RFS (Tian and others, 2020): cross-entropy on the base classes. Test it with logistic_regression.

    fsljax train --config=rfs_cifarfs

Its accuracy and time are in docs/results.md.
"""

from ml_collections import ConfigDict

from fsljax.config import classic


def get_config() -> ConfigDict:
    return classic.make_supervised_config("rfs", head="linear")
