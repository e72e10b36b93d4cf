"""Exports a backbone's weights under the PyTorch keys that it was loaded from."""

import numpy as np

from fsljax.backbones import ViT
from fsljax.model import Model
from fsljax.nn import torch_keys
from fsljax.pretrained import key_layouts


def export_state_dict(model: Model) -> dict[str, np.ndarray]:
    """Convert a model's backbone to a PyTorch state dictionary, without its head or its feature transform.

    A backbone from a hub model has that model's keys, without the prefix of a classification model. Of the backbones
    that are trained from scratch, a ResNet-12 has RFS's keys, a ResNet timm's and a ViT transformers'.

    Args:
        model: A pretrained, trained or fine-tuned model.

    Returns:
        Contiguous arrays by key, ready for `safetensors.numpy.save_file`. Weights are in float32.

    Raises:
        UserError: If the backbone has no PyTorch counterpart.
    """
    backbone = model.network.encoder
    renames = key_layouts.get_renames(backbone)
    variables = {name: {"encoder": tree["encoder"]} for name, tree in model.variables.items() if "encoder" in tree}
    state = torch_keys.build_state_dict(variables, renames)
    # Strict loading also requires these entries, which do not affect the features.
    for key in [key for key in state if key.endswith(".running_mean")]:
        state[key.replace("running_mean", "num_batches_tracked")] = np.zeros((), np.int64)
    if isinstance(backbone, ViT) and backbone.layer_scale and backbone.key_layout == "transformers":
        state["embeddings.mask_token"] = np.zeros((1, backbone.width), np.float32)
    return state
