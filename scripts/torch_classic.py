"""A timing baseline for whole runs: ProtoNet with easyfsl, or MAML in plain PyTorch, on fsljax's episode shapes.

    python scripts/torch_classic.py protonet|maml IMAGES.npy STEPS WAY SHOT QUERIES

IMAGES.npy holds uint8 [classes, images, 32, 32, 3]. A data loader worker applies random shifts and flips. The script
neither validates nor tests, and uses AdamW alone where fsljax also uses Muon.
"""

import sys
from unittest import mock

import numpy as np
import torch
from easyfsl.methods import PrototypicalNetworks
from easyfsl.samplers import TaskSampler
from torch import Tensor, nn
from torch.nn import functional
from torch_baseline import DEVICE, autocast

INNER_STEP_COUNT = 3
INNER_LEARNING_RATE = 0.1


class AugmentedDataset(torch.utils.data.Dataset):
    def __init__(self, path: str) -> None:
        images = torch.from_numpy(np.load(path))
        self.class_size = images.shape[1]
        self.padded_images = functional.pad(images.flatten(0, 1), (0, 0, 4, 4, 4, 4))

    def get_labels(self) -> list[int]:
        return [index // self.class_size for index in range(len(self.padded_images))]

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        top, left, flip = np.random.randint((9, 9, 2))
        image = self.padded_images[index, top : top + 32, left : left + 32]
        if flip:
            image = image.flip(1)
        return image, index // self.class_size


def build_conv4(track_running_stats: bool) -> nn.Module:
    layers: list[nn.Module] = []
    for in_channels in (3, 64, 64, 64):
        norm = nn.BatchNorm2d(64, track_running_stats=track_running_stats)
        layers += [nn.Conv2d(in_channels, 64, 3, padding=1, bias=False), norm, nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten())


def compute_protonet_logits(model: PrototypicalNetworks, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    with autocast():
        features = model.backbone(torch.cat([support, queries])).float()
    head = PrototypicalNetworks()
    head.process_support_set(features[: len(support)], labels)
    return head(features[len(support) :])


def compute_maml_logits(model: nn.Module, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    def apply_model(params: dict[str, Tensor], images: Tensor) -> Tensor:
        with autocast():
            return torch.func.functional_call(model, params, images).float()

    params = dict(model.named_parameters())
    for _ in range(INNER_STEP_COUNT):
        loss = functional.cross_entropy(apply_model(params, support), labels)
        gradients = torch.autograd.grad(loss, list(params.values()), create_graph=True)
        params = {
            name: value - INNER_LEARNING_RATE * gradient
            for (name, value), gradient in zip(params.items(), gradients, strict=True)
        }
    return apply_model(params, queries)


def normalize_images(images: Tensor) -> Tensor:
    return (images.to(DEVICE).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25


def train(method: str, path: str, step_count: int, way: int, shot: int, query_count: int) -> None:
    dataset = AugmentedDataset(path)
    # easyfsl 1.5 passes its base class an argument that PyTorch has removed.
    with mock.patch.object(torch.utils.data.Sampler, "__init__", return_value=None):
        sampler = TaskSampler(dataset, way, shot, query_count, step_count)
    loader = torch.utils.data.DataLoader(
        dataset, batch_sampler=sampler, num_workers=1, collate_fn=sampler.episodic_collate_fn
    )
    if method == "protonet":
        model = PrototypicalNetworks(build_conv4(track_running_stats=True))
        compute_logits = compute_protonet_logits
    else:
        model = nn.Sequential(build_conv4(track_running_stats=False), nn.Linear(256, way))
        compute_logits = compute_maml_logits
    model.to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    for support, support_labels, queries, query_labels, _ in loader:
        logits = compute_logits(model, normalize_images(support), support_labels.to(DEVICE), normalize_images(queries))
        loss = functional.cross_entropy(logits, query_labels.to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"Final loss: {loss.item():.2f}")


if __name__ == "__main__":
    method, path, *counts = sys.argv[1:]
    train(method, path, *map(int, counts))
