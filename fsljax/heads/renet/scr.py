"""Self-correlational representation (Kang and others, 2021)."""

import flax.linen as nn
from jaxtyping import Array, Float

from fsljax.heads.renet.correlation import NeighbourCorrelation
from fsljax.shapes import check_shapes


class SCR(nn.Module):
    """Self-correlational representation: `relu(Z + g(R))`, with `Z = relu(maps)`.

    `R` holds the channel-wise products of each position's unit vector with those of its 5x5 neighbourhood, and `g` is
    a convolutional bottleneck that reduces each neighbourhood to one vector.

    Attributes:
        hidden: The number of channels in the bottleneck.
    """

    hidden: int = 64

    @nn.compact
    @check_shapes
    def __call__(self, maps: Float[Array, "... h w c"], train: bool = False) -> Float[Array, "... h w c"]:
        """Return maps of the same shape. With `train`, the collection `batch_stats` must be mutable."""
        # The authors' ReLU is in-place, so their shortcut carries the rectified map too.
        maps = nn.relu(maps)
        return nn.relu(maps + NeighbourCorrelation(self.hidden, name="block")(maps, None, train))
