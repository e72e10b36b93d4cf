"""Pretrained backbones from the Hugging Face hub, or from a local directory with the same files."""

import re
from pathlib import Path

from fsljax import files
from fsljax.backbones import PRETRAINED, ViT, hub_config
from fsljax.backbones.base import PretrainedSpec
from fsljax.errors import UserError
from fsljax.model import Model, Provenance
from fsljax.network import Network
from fsljax.nn import torch_keys
from fsljax.pretrained import key_layouts, text
from fsljax.pretrained.repository import Repository

DEFAULT_MODEL = "facebook/dinov2-small"
# It precedes the backbone's keys in a transformers classification model.
_BACKBONE_PREFIX_PATTERN = r"^(convnext|dinov2|dinov2_with_registers|resnet|vit)\."
_IGNORED_KEY_PATTERN = r"embeddings\.mask_token|(fc|classifier|pooler|head)\..*"
_IMAGE_KEY_PATTERN = r"(?!text_model\.|logit_(scale|bias)$)"


def load_from_hub(name: str) -> Model:
    """Load a pretrained backbone from the hub, or from the hub's local cache.

    Args:
        name: The model's hub name, such as "facebook/dinov2-small", with an optional `@REVISION`.

    Returns:
        The backbone with its weights and preprocessing.

    Raises:
        UserError: If the download fails, or the architecture or the weight format is unsupported.
    """
    return _load_model(Repository(name))


def load_from_directory(directory: Path) -> Model:
    """Load a pretrained backbone from a local copy of a hub repository.

    Args:
        directory: Contains config.json, the safetensors weights and, if required, preprocessor_config.json.

    Returns:
        The backbone with its weights and preprocessing.

    Raises:
        UserError: If a file is missing or invalid, or the architecture is unsupported.
    """
    return _load_model(Repository(str(files.resolve_path(directory))))


def _load_model(repository: Repository) -> Model:
    spec = _read_spec(repository)  # rejects an unsupported model before its weights are downloaded
    weights = repository.read_weights(_IMAGE_KEY_PATTERN)
    state = {re.sub(_BACKBONE_PREFIX_PATTERN, "", key): value for key, value in weights.items()}
    network = Network(spec.backbone)
    renames = key_layouts.get_renames(spec.backbone)
    variables = torch_keys.load_state_dict(network, state, renames, _IGNORED_KEY_PATTERN, repository.source)
    provenance = Provenance(outside_data=True)
    if isinstance(spec.backbone, ViT) and spec.backbone.attention_pool:
        provenance = text.record_text_tower(provenance, repository)
    return Model(network.with_precision("auto"), variables, spec.preprocessing, provenance)


def _read_spec(repository: Repository) -> PretrainedSpec:
    source = repository.source
    config = repository.read_config("config.json")
    if config is None:
        raise UserError(f"{source} has no config.json, so it is not a transformers or timm model.")
    for reader in PRETRAINED:
        try:
            spec = reader(config, repository.read_config)
        except hub_config.ConfigError as error:
            raise UserError(f"Cannot load {source}. {error}") from error
        except KeyError as error:
            raise UserError(f"Cannot load {source}. Its JSON files lack the key {error}.") from error
        if spec is not None:
            return spec
    key = "architecture" if "architecture" in config else "model_type"
    raise UserError(
        f"Unsupported {key} {config.get(key)!r} in {source}/config.json. Supported: convnext, dinov2, "
        "dinov2_with_registers, resnet, siglip and vit from transformers, and convnext_SIZE, resnet18, resnet50, "
        "vit_SIZE_patchN_PIXELS, deit_SIZE_patchN_PIXELS and vit_SIZE_patch14[_reg4]_dinov2 from timm."
    )
