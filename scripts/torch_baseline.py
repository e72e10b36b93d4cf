"""The PyTorch baselines of scripts/benchmark.py, in channels-last layout and the device's fastest dtype.

Training excludes sampling and augmentation: its images are already normalised and on the device.
"""

import argparse
import importlib
import itertools
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from transformers_predict import get_device_and_dtype

DEVICE, DTYPE = get_device_and_dtype()

Workload = Callable[[], None]


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE, DTYPE, enabled=torch.float32 != DTYPE)


def synchronize_device() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def build_conv_norm(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    def __init__(self, body: list[nn.Module], shortcut: nn.Module, output_layers: list[nn.Module]) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        self.shortcut = shortcut
        self.output_layers = nn.Sequential(*output_layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.output_layers(self.body(x) + self.shortcut(x))


def build_resnet12_layers(widths: tuple[int, ...]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for in_channels, width in itertools.pairwise((3, *widths)):
        activation = nn.LeakyReLU(0.1, inplace=True)
        body = [
            build_conv_norm(in_channels, width),
            activation,
            build_conv_norm(width, width),
            activation,
            build_conv_norm(width, width),
        ]
        layers.append(ResidualBlock(body, build_conv_norm(in_channels, width, 1), [activation, nn.MaxPool2d(2)]))
    return layers


def build_resnet18_layers(widths: tuple[int, ...]) -> list[nn.Module]:
    relu = nn.ReLU(inplace=True)
    layers = [build_conv_norm(3, widths[0]), relu]
    for in_channels, width in itertools.pairwise((widths[0], *widths)):
        stride = 1 if in_channels == width else 2
        shortcut = nn.Identity() if stride == 1 else build_conv_norm(in_channels, width, 1, stride)
        first_body = [build_conv_norm(in_channels, width, 3, stride), relu, build_conv_norm(width, width)]
        second_body = [build_conv_norm(width, width), relu, build_conv_norm(width, width)]
        layers += [ResidualBlock(first_body, shortcut, [relu]), ResidualBlock(second_body, nn.Identity(), [relu])]
    return layers


def build_backbone(name: str, widths: tuple[int, ...]) -> nn.Module:
    if name == "resnet50":
        from torchvision.models import resnet50

        layers = list(resnet50().children())[:-2]
    elif name == "resnet12":
        layers = build_resnet12_layers(widths)
    else:
        layers = build_resnet18_layers(widths)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Bfau(nn.Module):
    def __init__(self, backbone: str, widths: tuple[int, ...], class_count: int = 64) -> None:
        super().__init__()
        self.encoder = build_backbone(backbone, widths)
        self.rotation_head = nn.Linear(class_count, 4)
        self.proxies = nn.Parameter(torch.randn(class_count, widths[-1]) / widths[-1] ** 0.5)

    def forward(self, pairs: Tensor, labels: Tensor) -> Tensor:
        """Returns the loss. `pairs` has shape [2 * n, 3, size, size]: every pair's first image, then every second."""
        views = torch.cat([pairs.rot90(rotation, (2, 3)) for rotation in range(4)])
        views = views.contiguous(memory_format=torch.channels_last)
        features = functional.normalize(self.encoder(views).float(), dim=1).unflatten(0, (4, 2, -1))
        logits = 20 * features @ functional.normalize(self.proxies, dim=1).T
        classification_loss = functional.cross_entropy(logits[0].flatten(0, 1), labels.repeat(2))
        alignment_loss = (features[:, 0] - features[:, 1]).norm(dim=-1).mean()
        distillation_loss = -(logits[0].softmax(-1).mean(0).detach() * logits.log_softmax(-1)).sum(-1).mean()
        rotation_labels = torch.arange(4, device=pairs.device).repeat_interleave(len(pairs))
        rotation_loss = functional.cross_entropy(self.rotation_head(logits).flatten(0, 2), rotation_labels)
        return classification_loss + alignment_loss + distillation_loss + rotation_loss


def make_training_steps(
    backbone: str, widths: tuple[int, ...], image_size: int, pair_count: int, use_compile: bool, step_count: int
) -> Workload:
    """Returns a function that runs `step_count` BFAU training steps."""
    torch.backends.cudnn.benchmark = True
    model = Bfau(backbone, widths).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4, fused=True)
    compile_mode = "reduce-overhead" if DEVICE == "cuda" else None
    # Without dynamic=False, a second input shape triggers recompilation to slower code for dynamic shapes.
    compute_loss = torch.compile(model, mode=compile_mode, dynamic=False) if use_compile else model
    images = torch.randn(2 * pair_count, 3, image_size, image_size, device=DEVICE)
    labels = torch.randint(64, (pair_count,), device=DEVICE)

    def run_steps() -> None:
        for _ in range(step_count):
            optimizer.zero_grad()
            with autocast():
                loss = compute_loss(images, labels)
            loss.backward()
            optimizer.step()
        synchronize_device()

    return run_steps


def make_embedding_workload(backbone: str, widths: tuple[int, ...], images: Tensor, batch_size: int) -> Workload:
    """Returns a function that embeds uint8 `images` from the host, with batch norm folded into the convolutions."""
    model = fuse(build_backbone(backbone, widths).eval()).to(DEVICE, DTYPE, memory_format=torch.channels_last)

    @torch.inference_mode()
    def embed_images() -> None:
        for batch in images.split(batch_size):
            model((batch.to(DEVICE, DTYPE).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25).cpu()

    return embed_images


def count_flops(workload: Workload) -> int:
    with FlopCounterMode(display=False) as counter:
        workload()
    return counter.get_total_flops()


def load_reference_renet(directory: str, shot: int, query_count: int, batch_size: int) -> tuple[Workload, Workload]:
    """Loads the RENet authors' network.

    Args:
        directory: A checkout of github.com/dahyun-kang/renet.
        shot: The number of support images per class, in a 5-way episode.
        query_count: The number of queries per class.
        batch_size: The number of additional images for the base-class loss.

    Returns:
        Functions that run one training step and one test episode.
    """
    sys.path.insert(0, directory)
    settings = argparse.Namespace(
        num_class=64, self_method="scr", temperature=0.2, temperature_attn=5, way=5, shot=shot
    )
    model = importlib.import_module("models.renet").RENet(settings).to(DEVICE)
    model.encoder.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    episode_images = torch.randn(5 * (shot + query_count), 3, 84, 84, device=DEVICE)
    batch_images = torch.randn(batch_size, 3, 84, 84, device=DEVICE)

    def compute_episode_logits() -> Tensor:
        feature_maps = model.encode(episode_images, False)
        return model.cca(feature_maps[None, : 5 * shot], feature_maps[5 * shot :])

    def run_training_step() -> None:
        model.train().zero_grad()
        with autocast():
            all_logits = *compute_episode_logits(), model.fc_forward(model.encode(batch_images, False))
        losses = [
            functional.cross_entropy(logits.float(), torch.arange(len(logits), device=DEVICE) % 5)
            for logits in all_logits
        ]
        torch.stack(losses).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        synchronize_device()

    @torch.no_grad()
    def run_test_episode() -> None:
        model.eval()
        with autocast():
            compute_episode_logits().cpu()

    return run_training_step, run_test_episode
