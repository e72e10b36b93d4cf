"""Text features in the space of a model's pooled image features, with a disk cache."""

import contextlib
import dataclasses
import hashlib
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from fsljax import files
from fsljax.errors import UserError
from fsljax.model import Model, Provenance
from fsljax.pretrained import text_tower
from fsljax.pretrained.repository import Repository

_FEATURES_VERSION = 1  # increment it when the same tower gives different features
_SCALE_KEY = "logit_scale"
_PROJECTION_KEY = "text_model.head.weight"


def record_text_tower(provenance: Provenance, repository: Repository) -> Provenance:
    """Return `provenance` with a reference to the text tower in `repository`, or unchanged if it has none.

    Of the tower's weights only the final projection is read, whose hash identifies them.
    """
    state = repository.read_weights(f"({_SCALE_KEY}|{re.escape(_PROJECTION_KEY)})$")
    if state.keys() != {_SCALE_KEY, _PROJECTION_KEY}:
        return provenance
    return dataclasses.replace(
        provenance,
        text_source=repository.resolve_source(),
        text_fingerprint=hashlib.sha256(state[_PROJECTION_KEY].tobytes()).hexdigest()[:16],
        logit_scale=math.exp(state[_SCALE_KEY].item()),
    )


def encode_texts(model: Model, texts: Sequence[str]) -> Float[np.ndarray, "n d"]:
    """Embed texts in the space of the model's pooled image features.

    The features are cached on disk. The text tower and its tokenizer are loaded only if a text is not cached.

    Args:
        model: A model whose `reads_text` is true.
        texts: Complete prompts, such as "a photo of a cat.". Each is truncated to the tower's length, 64 tokens.

    Returns:
        One float32 unit vector per text.

    Raises:
        UserError: If the model does not read text, `texts` is invalid, or the text tower is missing or has changed.
    """
    provenance = model.provenance
    if not model.reads_text:
        raise UserError(
            "This model has no text tower. Use a SigLIP model that was not trained further, such as "
            "google/siglip-base-patch16-224."
        )
    if isinstance(texts, str) or len(texts) == 0 or not all(isinstance(text, str) for text in texts):
        raise UserError(f"texts must be a non-empty list of strings, but is {texts!r}.")
    # The tokenizer rejects the surrogates that stand for undecodable bytes in a file name.
    texts = [text.encode(errors="replace").decode() for text in texts]
    paths = {text: _get_cache_path(provenance, text) for text in texts}
    rows = {text: row for text, path in paths.items() if (row := _read_row(path)) is not None}
    if new_texts := [text for text in paths if text not in rows]:
        features = text_tower.compute_text_features(_open_repository(provenance), new_texts)
        for text, row in zip(new_texts, features, strict=True):
            rows[text] = row
            _write_row(paths[text], row)
    return np.stack([rows[text] for text in texts])


def _open_repository(provenance: Provenance) -> Repository:
    repository = Repository(provenance.text_source)
    if repository.find_file("config.json") is None:
        raise UserError(f"The model's text tower was in {repository.source}, which has no config.json now. Restore it.")
    if record_text_tower(Provenance(), repository).text_fingerprint != provenance.text_fingerprint:
        raise UserError(
            f"The text tower in {repository.source} has changed since this model was loaded from it, so it does not "
            "match the image tower. Restore the original weights, or load the model from there again."
        )
    return repository


def _get_cache_path(provenance: Provenance, text: str) -> Path:
    key = files.hash_values(_FEATURES_VERSION, provenance.text_source, provenance.text_fingerprint, text)
    return files.get_cache_directory() / "texts" / key


def _read_row(path: Path) -> Float[np.ndarray, " d"] | None:
    """A missing or corrupt file is a cache miss."""
    with contextlib.suppress(OSError):
        if payload := files.strip_checksum(path.read_bytes()):
            return np.frombuffer(payload, np.float32)
    return None


def _write_row(path: Path, row: Float[np.ndarray, " d"]) -> None:
    """Errors are ignored, since the cache is optional."""
    with contextlib.suppress(OSError):
        files.write_bytes(path, files.append_checksum(row.tobytes()))
