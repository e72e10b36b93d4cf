"""A timing baseline for `fsljax predict --finetune`: the same blocks, fine-tuned in plain PyTorch.

    python scripts/torch_finetune.py SUPPORT_DIR QUERY_DIR

As in fsljax, the frozen blocks run once on 8 crops of each support image, and two cross-validation runs on half of the
support set precede the final one. The step count, batch size and resolution are the same, but there is no token
dropping and no weight interpolation.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Dinov2Model
from transformers_predict import (
    MODEL_NAME,
    embed_in_batches,
    get_device_and_dtype,
    list_support,
    load_image,
    print_predictions,
)

FROZEN_BLOCK_COUNT = 8
CROP_COUNT = 8
CROP_SIZE = 168
BATCH_SIZE = 16
DEVICE, DTYPE = get_device_and_dtype()


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE, DTYPE, enabled=torch.float32 != DTYPE)


def sample_crop(image: Tensor) -> Tensor:
    """Returns a random square crop of a [3, 224, 224] image, resized and randomly flipped, with a batch axis."""
    box_size = np.random.randint(142, 225)
    top, left = np.random.randint(225 - box_size, size=2)
    box = image[None, :, top : top + box_size, left : left + box_size]
    crop = functional.interpolate(box, CROP_SIZE, mode="bilinear")
    return crop.flip(3) if np.random.rand() < 0.5 else crop


@torch.no_grad()
def compute_frozen_tokens(frozen_blocks: nn.Module, path: Path) -> Tensor:
    image = torch.from_numpy(load_image(path))
    crops = torch.cat([sample_crop(image) for _ in range(CROP_COUNT)])
    with autocast():
        return frozen_blocks(crops.to(DEVICE))


def train(trainable_blocks: nn.Module, tokens: Tensor, features: Tensor, labels: Tensor, step_count: int) -> None:
    proxies = functional.normalize(functional.one_hot(labels).float().T @ features).requires_grad_()
    parameter_groups = [{"params": trainable_blocks.parameters(), "lr": 3e-5}, {"params": [proxies]}]
    optimizer = torch.optim.AdamW(parameter_groups, fused=True)
    for _ in range(step_count):
        image_indices = torch.randint(len(labels), (BATCH_SIZE,))
        crop_indices = torch.randint(CROP_COUNT, (BATCH_SIZE,))
        with autocast():
            pooled = trainable_blocks(tokens[image_indices, crop_indices])[:, 0]
        logits = 10 * functional.normalize(pooled.float()) @ functional.normalize(proxies).T
        optimizer.zero_grad()
        functional.cross_entropy(logits, labels[image_indices]).backward()
        optimizer.step()


def main(support_directory: str, query_directory: str) -> None:
    model = Dinov2Model.from_pretrained(MODEL_NAME, local_files_only=True).to(DEVICE)
    frozen_blocks = nn.Sequential(model.embeddings, *model.encoder.layer[:FROZEN_BLOCK_COUNT])
    trainable_blocks = nn.Sequential(*model.encoder.layer[FROZEN_BLOCK_COUNT:], model.layernorm)
    initial_state = {name: value.clone() for name, value in trainable_blocks.state_dict().items()}

    @torch.no_grad()
    def embed_batch(images: np.ndarray) -> np.ndarray:
        with autocast():
            return model(torch.from_numpy(images).to(DEVICE)).pooler_output.float().cpu().numpy()

    paths, class_names = list_support(support_directory)
    labels = torch.from_numpy(np.unique(class_names, return_inverse=True)[1]).to(DEVICE)
    tokens = torch.stack([compute_frozen_tokens(frozen_blocks, path) for path in paths])
    features = torch.from_numpy(embed_in_batches(embed_batch, paths)).to(DEVICE)

    def finetune_on(subset: slice) -> None:
        trainable_blocks.load_state_dict(initial_state)
        train(trainable_blocks, tokens[subset], features[subset], labels[subset], 25 + len(labels) // 2)

    for fold in (slice(0, None, 2), slice(1, None, 2)):
        finetune_on(fold)
        embed_in_batches(embed_batch, paths)  # the cost of validating the fold
    finetune_on(slice(None))
    print_predictions(lambda paths: embed_in_batches(embed_batch, paths), support_directory, query_directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
