"""One model's image features, by content hash."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from fsljax.model import Model
from fsljax.prediction.cache import EncodedFiles, encode_files
from fsljax.prediction.ensemble import Ensemble
from fsljax.review.file_signature import has_content


class FeatureStore:
    """Entries are only ever added, so other threads may look them up while one thread embeds.

    Args:
        model: The model that embeds the images.
        feature_kind: "pooled", "tuned" or "maps".
        device_lock: Acquired for each batch, so that its holder pauses embedding between two batches.
    """

    def __init__(self, model: Model | Ensemble, feature_kind: str, device_lock: threading.Lock) -> None:
        self.model = model
        self.features: dict[str, np.ndarray] = {}
        self.errors: dict[str, str] = {}  # for the examples that cannot be decoded
        self._feature_kind = feature_kind
        self._device_lock = device_lock
        self._cached_matrix: tuple[Sequence[str], np.ndarray] | None = None

    def is_pending(self, content_hash: str) -> bool:
        return content_hash not in self.features and content_hash not in self.errors

    def embed_files(self, paths: Sequence[str]) -> EncodedFiles:
        encoder = self.model.get_encoder(self._feature_kind)

        def encode_batch(images: Any) -> Any:
            with self._device_lock:
                return jax.block_until_ready(encoder.function(images))

        encoded = encode_files(self.model, self._feature_kind, paths, encoder._replace(function=encode_batch))
        for content_hash, row in zip(encoded.contents, encoded.features, strict=True):
            if content_hash:  # empty if the file appeared between hashing and decoding
                self.features[content_hash] = row
        return encoded

    def embed_examples(self, paths_by_hash: Mapping[str, str]) -> None:
        """A hash stays pending if its file has been moved or edited since it was listed."""
        items = list(paths_by_hash.items())
        encoded = self.embed_files([path for _, path in items])
        for index, error in encoded.errors.items():
            content_hash, path = items[index]
            if has_content(path, content_hash):
                self.errors[content_hash] = error

    def stack_features(self, content_hashes: Sequence[str]) -> Float[np.ndarray, "n ..."]:
        return np.array([self.features[content_hash] for content_hash in content_hashes])

    def get_query_matrix(self, content_hashes: Sequence[str]) -> Float[np.ndarray, "n ..."]:
        """`stack_features`, with the last result cached: every correction classifies the same queries again."""
        cached = self._cached_matrix
        if cached is None or cached[0] != content_hashes:
            cached = self._cached_matrix = content_hashes, self.stack_features(content_hashes)
        return cached[1]
