"""The papers' settings on each benchmark, which the files in configs/ build on."""

from ml_collections import ConfigDict

from fsljax.config.files import override_config
from fsljax.config.schema import PRINTED_BFAU, get_default_config
from fsljax.transforms.preprocess import CIFAR, Preprocessing

RENET_CIFAR = (0.5071, 0.4866, 0.4409), (0.2009, 0.1984, 0.2023)
RENET_IMAGENET = tuple(x / 255 for x in (125.3, 123.0, 113.9)), tuple(x / 255 for x in (63.0, 62.1, 66.7))
RENET_CROP = 84 / 92

# Epochs, batch and milestones.
_BFAU_SCHEDULES = {
    "cifar_fs": (60, 56, (40, 50)),
    "mini_imagenet": (60, 32, (40, 50)),
    "tiered_imagenet": (100, 32, (60, 80)),
    "cub_closer_look": (100, 32, (60, 80)),
}
# Ordinary batch, lambda, attention temperature, and the epochs and milestones at one shot.
_RENET_SETTINGS = {
    "cifar_fs": (64, 0.5, 5, 80, (60, 70)),
    "mini_imagenet": (128, 0.25, 5, 80, (60, 70)),
    "tiered_imagenet": (256, 0.25, 5, 100, (60, 80)),
    "cub_feat": (64, 1.5, 2, 80, (60, 70)),
}


def get_preprocessing(config: ConfigDict) -> Preprocessing:
    model = config.model
    return Preprocessing(model.size, round(model.size / model.test_crop), model.mean, model.std, model.resample)


def make_benchmark_config(benchmark: str) -> ConfigDict:
    """Return the default config on the data of `benchmark`."""
    # CIFAR-100 holds one benchmark only, so it needs no hint, and shares its store with `fsljax data`.
    return override_config(
        get_default_config(), {"data": benchmark, "store.benchmark": "" if benchmark == "cifar_fs" else benchmark}
    )


def _set_schedule(
    config: ConfigDict, epochs: int, milestones: tuple[int, ...], factors: tuple[float, ...]
) -> ConfigDict:
    config.epochs, config.optimizer.factors = epochs, factors
    config.optimizer.milestones = tuple(epoch / epochs for epoch in milestones)
    return config


def make_bfau_config(benchmark: str, as_printed: bool = False) -> ConfigDict:
    """Return the paper's schedule, in the reading that did best on validation classes or exactly as printed."""
    config = make_bfau_base_config(benchmark)
    config.model.scale = 10.0
    if as_printed:
        return override_config(config, {"as_printed": True, **PRINTED_BFAU})
    config.bfau.update(ce_on_views=True, fa=0.2, kd=0.2)
    return config


def make_bfau_base_config(benchmark: str) -> ConfigDict:
    """Return the paper's schedule with every loss at weight 1, as in the paper's ablations."""
    config = make_benchmark_config(benchmark)
    epochs, config.batch, milestones = _BFAU_SCHEDULES[benchmark]
    config.paper = "bfau"
    if benchmark == "cifar_fs":
        config.model.size, (config.model.mean, config.model.std) = 32, CIFAR
    else:
        config.model.test_crop = RENET_CROP
    return _set_schedule(config, epochs, milestones, (0.1, 0.1))


def apply_short_schedule(config: ConfigDict) -> ConfigDict:
    """Adapt BFAU to a short run: Muon, and one labelled rotation per pair instead of three unlabelled ones."""
    config.paper = ""
    config.optimizer.update(schedule="linear", warmup=0.03, nesterov=True, muon_rate=0.02)
    config.bfau.update(extra_views=1, ce_on_views=True)
    config.augment.update(crop="padded", jitter=0.4)
    return config


def apply_glyph_settings(config: ConfigDict) -> ConfigDict:
    """Select a network of one-eighth width on the embedded data, for two CPU cores."""
    config.update(data="glyphs", paper="", checkpoints=5)
    config.store.benchmark = ""
    config.model.update(width=0.125, size=32, test_crop=1.0, mean=(0.15,) * 3, std=(0.3,) * 3)
    # A flipped character is another character.
    config.augment.update(crop="padded", padding=0.0625, flip=False, jitter=0.0, erase_chance=0.0)
    config.eval.update(episodes=2000, val_episodes=300, val_pictures=40, pixel_baseline=True)
    return config


def make_renet_config(benchmark: str, shot: int) -> ConfigDict:
    """Return the settings of the RENet authors' code."""
    config = make_benchmark_config(benchmark)
    config.batch, episode_weight, temperature, epochs, milestones = _RENET_SETTINGS[benchmark]
    config.renet.update(episode_weight=episode_weight, attention_temperature=temperature)
    config.update(method="renet", paper="renet", shot=shot)
    config.model.test_crop = RENET_CROP
    config.model.mean, config.model.std = RENET_CIFAR if benchmark == "cifar_fs" else RENET_IMAGENET
    config.optimizer.update(rate=0.1, nesterov=True, clip=2.0)
    config.eval.update(episodes=2000, val_episodes=200, val_pictures=100)
    if shot > 1:
        epochs, milestones = 60, (40, 50)
    return _set_schedule(config, epochs, milestones, (0.05, 0.05))


def make_cross_attention_config(benchmark: str, variant: str, shot: int) -> ConfigDict:
    """Return the settings of the CSA and CAA paper. `variant` is the value of `renet.cross`."""
    config = make_renet_config(benchmark, shot)
    config.update(method="dense_episodes", paper=variant)
    config.renet.update(cross=variant, episodes=8, episodes_in_turn=True)  # batched, they exceed a T4's memory
    config.augment.update(crop="padded", padding=8 / 84, erase_chance=0.5)
    config.model.test_crop = 1.0  # training shifts the whole image and never zooms in
    if benchmark == "tiered_imagenet":
        config.renet.episodes_an_epoch = 13_980
        return _set_schedule(config, 80, (20, 40, 60), (0.1, 0.1, 0.1))
    return _set_schedule(config, 90, (60, 70, 80), (0.06, 0.2, 0.2))


def apply_moco_settings(config: ConfigDict) -> ConfigDict:
    """MoCo v2 pre-training for a BFAU config's data and network: at 60 epochs of 32 pairs, 200 of 256 images."""
    config.update(method="moco", paper="", epochs=round(config.epochs * 10 / 3), batch=min(8 * config.batch, 256))
    config.optimizer.update(rate=0.03, weight_decay=1e-4, schedule="cosine", muon_rate=0.0)
    config.augment.update(crop="resized", min_area=0.2, jitter=0.4, hue=0.1, jitter_chance=0.8)
    config.augment.update(grey_chance=0.2, blur_chance=0.5)
    config.eval.tune = False
    return config


def apply_small_renet_settings(config: ConfigDict) -> ConfigDict:
    """A recipe of RENet, CSA or CAA on `glyphs`. 48 px leaves attention a 3x3 map."""
    config = apply_glyph_settings(config)
    config.update(epochs=2, batch=16)
    config.model.size = 48
    config.renet.update(hidden=16, queries=3, episodes=1, episodes_an_epoch=400, episodes_in_turn=False)
    config.optimizer.update(schedule="linear", warmup=0.03, muon_rate=0.02)
    config.eval.update(episodes=600, val_episodes=100, tune=False)
    return config


def make_renet_cpu_config(cross: str, shot: int) -> ConfigDict:
    """RENet's recipe on CIFAR-FS, scaled down for two CPU cores.

    The head's work grows with the number of query-support pairs. So an episode is small, and the backbone learns
    mostly from the ordinary batch. CSA and CAA take this recipe too: their own did worse on validation classes.
    """
    config = make_renet_config("cifar_fs", shot)
    config.update(paper="", epochs=4, batch=48, checkpoints=3)
    config.model.update(backbone="resnet12_unpooled", width=0.2, size=40, test_crop=1.0)
    config.renet.update(cross=cross, hidden=16, queries=2)
    config.optimizer.update(schedule="linear", warmup=0.03, muon_rate=0.02)
    config.augment.update(crop="padded", padding=0.1)
    config.eval.update(shots=(shot,), episodes=600, val_episodes=100, tune=False)
    return config
