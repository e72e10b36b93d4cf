"""The raw-pixel baseline."""

from fsljax.backbones.base import Backbone, Features, Maps


class Pixels(Backbone):
    """A backbone without parameters, whose feature vector is the flattened input image."""

    @property
    def block_layers(self) -> list[tuple[str, ...]]:
        return []

    def make_features(self, penultimate: Maps, last: Maps) -> Features:
        flattened = last.reshape(len(last), -1)
        return Features(last, flattened, flattened)
