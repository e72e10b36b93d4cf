"""Image transforms and samplers that run on the device.

All are pure functions, so they work inside `jax.jit`. The samplers return indices into a dataset whose images are
sorted by class.

Example:
    ```python
    preprocessing = Preprocessing(size=32, resize=32, mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25))

    @jax.jit
    def make_batch(key, step, images, labels):
        sample_key, augment_key = jax.random.split(key)
        indices = sample_batch(sample_key, step, batch_size=64, image_count=len(images))
        augment_key = jax.random.fold_in(augment_key, step)
        inputs = augment_images(augment_key, images[indices], jnp.ones(64), Augmentation(), preprocessing)
        return inputs, labels[indices]
    ```
"""

from fsljax.transforms.augment import Augmentation, augment_images
from fsljax.transforms.preprocess import Preprocessing
from fsljax.transforms.sampling import Episode, sample_batch, sample_episode, sample_pairs
from fsljax.transforms.views import add_views

__all__ = [
    "Augmentation",
    "Episode",
    "Preprocessing",
    "add_views",
    "augment_images",
    "sample_batch",
    "sample_episode",
    "sample_pairs",
]
