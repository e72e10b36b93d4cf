"""Baseline++ (Chen and others, 2019): RFS with a cosine head.

    fsljax train --config=baseline_plus_cifarfs

Its accuracy and time are in docs/results.md.
"""

from ml_collections import ConfigDict

from fsljax.config import classic


def get_config() -> ConfigDict:
    return classic.make_supervised_config("baseline_plus", head="cosine")
