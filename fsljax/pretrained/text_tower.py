"""The text tower of SigLIP (Zhai and others, 2023), and its tokenizer."""

import string
from collections.abc import Sequence

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from fsljax.backbones import hub_config
from fsljax.backbones.vit_configs import SIGLIP_DEFAULTS
from fsljax.errors import UserError
from fsljax.nn import torch_keys
from fsljax.nn.dense import Dense
from fsljax.nn.layers import l2_normalize
from fsljax.nn.transformer import ACTIVATIONS, TransformerBlock
from fsljax.pretrained import key_layouts
from fsljax.pretrained.repository import Repository

# A fixed size needs one compiled program, and makes a text's features independent of the other texts.
_BATCH_SIZE = 4
_DEFAULT_PAD_TOKEN = "</s>"


class TextTower(nn.Module):
    """A bidirectional transformer, whose output is a projection of the last token, which is usually padding.

    Attributes:
        vocabulary_size: The number of distinct tokens.
        length: The number of tokens to which every text is padded or truncated.
        width: The embedding dimension.
        depth: The number of transformer blocks.
        heads: The number of attention heads.
        hidden: The hidden dimension of each MLP.
        epsilon: The epsilon of layer norm.
        activation: The activation of each MLP, by its name in transformers.
        output_width: The dimension of the joint space.
    """

    vocabulary_size: int
    length: int
    width: int
    depth: int
    heads: int
    hidden: int
    epsilon: float
    activation: str
    output_width: int

    @nn.compact
    def __call__(self, token_ids: Int[Array, "n length"]) -> Float[Array, "n d"]:
        """Return one unit vector per text."""
        embedding_init = nn.initializers.normal(0.02)
        x = self.param("tokens", embedding_init, (self.vocabulary_size, self.width))[token_ids]
        x += self.param("positions", embedding_init, (self.length, self.width))
        for index in range(self.depth):
            block = TransformerBlock(
                self.heads, self.hidden, self.epsilon, "float32", self.activation, name=f"block_{index}"
            )
            x = block(x, (self.length - 1 if index + 1 == self.depth else 0, self.length))
        x = nn.LayerNorm(self.epsilon, name="norm")(x[:, -1])
        return l2_normalize(Dense(self.output_width, "float32", name="head")(x))


_apply_tower = jax.jit(TextTower.apply, static_argnums=0)


def compute_text_features(repository: Repository, texts: Sequence[str]) -> Float[np.ndarray, "n d"]:
    """Load a text tower and run it in float32.

    Args:
        repository: The files of a SigLIP model.
        texts: At least one text.

    Returns:
        One unit vector per text.

    Raises:
        UserError: If a file is missing or invalid, or a setting is unsupported.
    """
    tower = _build_tower(repository)
    token_ids = _tokenize_texts(repository, texts, tower)
    state = repository.read_weights(r"text_model\.")
    input_spec = jax.ShapeDtypeStruct((1, tower.length), np.int32)
    variables = jax.device_put(
        torch_keys.load_state_dict(tower, state, key_layouts.SIGLIP_TEXT, "", repository.source, input_spec)
    )
    padded_ids = np.pad(token_ids, ((0, -len(texts) % _BATCH_SIZE), (0, 0)))
    with jax.default_matmul_precision("highest"):
        batches = [_apply_tower(tower, variables, ids) for ids in padded_ids.reshape(-1, _BATCH_SIZE, tower.length)]
    return np.concatenate(batches)[: len(texts)]


def _build_tower(repository: Repository) -> TextTower:
    config = SIGLIP_DEFAULTS | (repository.read_config("config.json") or {}).get("text_config", {})
    try:
        activation = hub_config.get_supported(config, "hidden_act", ACTIVATIONS, None)
    except hub_config.ConfigError as error:
        raise UserError(f"Cannot load the text tower of {repository.source}. {error}") from error
    return TextTower(
        vocabulary_size=config.get("vocab_size", 32000),
        length=config.get("max_position_embeddings", 64),
        width=config["hidden_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        hidden=config["intermediate_size"],
        epsilon=config["layer_norm_eps"],
        activation=activation,
        output_width=config.get("projection_size") or config["hidden_size"],
    )


def _tokenize_texts(repository: Repository, texts: Sequence[str], tower: TextTower) -> Int[np.ndarray, "n length"]:
    import tokenizers

    path = repository.require_file("tokenizer.json")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises no narrower class
        raise UserError(f"{path} is not a valid tokenizer ({error}). Download it again.") from error
    config = repository.read_config("tokenizer_config.json") or {}
    pad_token = config.get("pad_token") or _DEFAULT_PAD_TOKEN
    if isinstance(pad_token, dict):
        pad_token = pad_token["content"]
    pad_id = tokenizer.token_to_id(pad_token)
    if pad_id is None:
        raise UserError(f"{path} lacks the padding token {pad_token!r}. Set pad_token in tokenizer_config.json.")
    tokenizer.enable_truncation(tower.length)
    tokenizer.enable_padding(length=tower.length, pad_id=pad_id, pad_token=pad_token)
    # SigLIP is trained on lowercase text without punctuation, but its tokenizer.json keeps "/", "<" and ">".
    removed_characters = string.punctuation if config.get("tokenizer_class") == "SiglipTokenizer" else ""
    translation = str.maketrans("", "", removed_characters)
    encodings = [tokenizer.encode(text.lower().translate(translation)) for text in texts]
    token_ids = np.array([encoding.ids for encoding in encodings], np.int32)
    if token_ids.max() >= tower.vocabulary_size:
        raise UserError(f"{path} gives the token ID {token_ids.max()}, but vocab_size={tower.vocabulary_size}.")
    return token_ids
