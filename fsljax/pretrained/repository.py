"""Reads the files of a pretrained model, from the hub or from a local directory."""

import dataclasses
import re
from pathlib import Path

import safetensors

from fsljax import files
from fsljax.backbones import hub_config
from fsljax.errors import UserError
from fsljax.nn.torch_keys import StateDict
from fsljax.pretrained import hub

WEIGHTS_FILE = "model.safetensors"
_SHARD_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
# Their processors equal `hub_config.DINOV2_PROCESSOR`, so a cache with only config and weights works offline.
_ORIGINAL_DINOV2_MODELS = ("facebook/dinov2-small", "facebook/dinov2-base", "facebook/dinov2-large")


def read_safetensors(path: Path, key_pattern: str = "") -> StateDict:
    """Read the arrays in `path` whose keys start with a match of `key_pattern`. Raises `UserError` if it is invalid."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return {key: file.get_tensor(key) for key in file.keys() if re.match(key_pattern, key)}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is truncated or is not a safetensors file ({error}). Download it again.") from error


@dataclasses.dataclass(frozen=True)
class Repository:
    """The files of one pretrained model.

    Attributes:
        source: The absolute path of a directory, or a hub name with an optional `@REVISION`.
    """

    source: str

    @property
    def is_local(self) -> bool:
        return Path(self.source).is_absolute()

    def resolve_source(self) -> str:
        """Return the directory, or the hub name pinned to the commit that its files come from."""
        if self.is_local:
            return self.source
        commit = self.require_file("config.json").parent.name  # the cache has one directory per commit
        return f"{self.source.partition('@')[0]}@{commit}"

    def find_file(self, filename: str) -> Path | None:
        """Return the local path of `filename`, downloading it if necessary, or None if there is no such file."""
        if self.is_local:
            path = Path(self.source, filename)
            return path if path.is_file() else None
        if self.source in _ORIGINAL_DINOV2_MODELS and filename == hub_config.PROCESSOR_FILE:
            return None
        return hub.fetch_file(self.source, filename)

    def require_file(self, filename: str) -> Path:
        """Like `find_file`, but raise `UserError` if there is no such file."""
        path = self.find_file(filename)
        if path is None:
            raise UserError(f"{self.source} lacks {filename}.")
        return path

    def read_config(self, filename: str) -> hub_config.Config | None:
        """Return the JSON object in `filename`, or None if there is no such file."""
        path = self.find_file(filename)
        if path is None:
            return None
        config = files.read_json(path)
        if not isinstance(config, dict):
            raise UserError(f"{path} must contain a JSON object, but contains a {type(config).__name__}.")
        return config

    def read_weights(self, key_pattern: str) -> StateDict:
        """Read the weights whose keys start with a match of `key_pattern`, from all shards."""
        state = {}
        for path in self._find_weight_files():
            state.update(read_safetensors(path, key_pattern))
        return state

    def _find_weight_files(self) -> list[Path]:
        # If the index is already cached, skip the request for unsharded weights.
        is_sharded = self.require_file("config.json").with_name(_SHARD_INDEX_FILE).is_file()
        if not is_sharded:
            weights_path = self.find_file(WEIGHTS_FILE)
            if weights_path is not None:
                return [weights_path]
        index = self.read_config(_SHARD_INDEX_FILE)
        if not index:
            raise UserError(
                f"{self.source} lacks {WEIGHTS_FILE}, and fsljax reads no other weight format, such as "
                "pytorch_model.bin. Load the model in transformers, call save_pretrained(DIRECTORY), and pass that "
                "directory."
            )
        return [self.require_file(filename) for filename in sorted(set(index["weight_map"].values()))]
