"""Layers and fast convolutions."""

from fsljax.nn.layers import ConvNorm, l2_normalize

__all__ = ["ConvNorm", "l2_normalize"]
