"""Settings for the classic methods, which their files in configs/ build on."""

from ml_collections import ConfigDict

from fsljax.config.recipes import make_benchmark_config
from fsljax.transforms.preprocess import CIFAR


def _make_base_config(name: str, epochs: int) -> ConfigDict:
    """Return the settings that the classic methods share: a short schedule with Muon, for two CPU cores."""
    config = make_benchmark_config("cifar_fs")
    config.update(paper=name, epochs=epochs, checkpoints=5)
    config.model.size, (config.model.mean, config.model.std) = 32, CIFAR
    config.optimizer.update(schedule="linear", warmup=0.03, nesterov=True, muon_rate=0.02)
    config.augment.update(crop="padded")
    config.eval.update(episodes=2000, val_episodes=300, val_pictures=100, tune=False, shrink=True)
    return config


def make_episodic_config(name: str, epochs: int, shot: int, way: int, queries: int) -> ConfigDict:
    """Train the head `name` on episodes, with a randomly initialised Conv-4."""
    config = _make_base_config(name, epochs)
    config.update(method="episodic", shot=shot)
    config.model.backbone = "conv4"
    config.episodic.update(classifier=name, way=way, queries=queries)
    config.optimizer.update(name="adamw", rate=3e-3, weight_decay=0.01)
    return config


def make_supervised_config(name: str, head: str) -> ConfigDict:
    """Plain cross-entropy on a narrow ResNet-12, whose last map is 4x4."""
    config = _make_base_config(name, epochs=5)
    config.update(batch=32)
    config.model.update(backbone="resnet12_unpooled", width=0.2, head=head, scale=10.0)
    config.bfau.update(fa=0.0, kd=0.0, ssl=0.0)
    return config


def make_rfs_finetuning_config(name: str) -> ConfigDict:
    """Fine-tune on episodes at a low rate, from the backbone of `rfs_cifarfs`."""
    config = make_episodic_config(name, epochs=2, shot=2, way=10, queries=4)
    config.update(pretrain="rfs_cifarfs")
    config.model.update(backbone="resnet12_unpooled", width=0.2)
    config.optimizer.update(backbone_factor=0.1, muon_rate=0.0)
    return config
