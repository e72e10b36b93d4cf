"""An in-memory index of the query images."""

import functools
import itertools
import os
import random
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fsljax.images.walk import find_images
from fsljax.review.file_signature import FileSignature, read_signature


class QueryImage(NamedTuple):
    """One version of a file. An edited file gets a new `id`, which invalidates thumbnails and pending requests."""

    id: str
    path: str
    name: str
    signature: FileSignature
    content_hash: str = ""  # empty until it has been embedded
    error: str = ""  # why it cannot be decoded


class ChangeCounts(NamedTuple):
    added: int
    removed: int
    modified: int


class ImageCollection:
    """The images below `paths`, except those in `excluded_directories`.

    Attributes:
        images: By id, in embedding order. That is shuffled, so that the first images to appear are diverse.
        ordered_paths: In the order in which `predict` lists them.
    """

    def __init__(self, paths: Sequence[str], excluded_directories: Collection[str]) -> None:
        self.paths = paths
        self.images: dict[str, QueryImage] = {}
        self.ordered_paths: list[str] = []
        self._excluded_directories = frozenset(map(os.path.realpath, excluded_directories))
        self._ids = map(str, itertools.count())

    def scan(self, example_paths: Collection[str]) -> dict[str, FileSignature]:
        """Lists the images that are not among `example_paths`, without changing the index."""
        image_paths = []
        for path in self.paths:
            if os.path.isdir(path):
                image_paths += find_images(path, self._excluded_directories).images
            elif os.path.lexists(path):
                image_paths.append(path)

        resolve_directory = functools.cache(os.path.realpath)

        def get_location(path: str) -> tuple[str, str]:
            """Resolves only the directory, so that a link to an example is still a query."""
            directory, name = os.path.split(path)
            return resolve_directory(directory), name

        example_locations = set(map(get_location, example_paths))
        return {path: read_signature(path) for path in image_paths if get_location(path) not in example_locations}

    def apply_listing(self, signatures: dict[str, FileSignature]) -> ChangeCounts:
        """Updates the index from the result of `scan`."""
        previous_paths = set(self.ordered_paths)
        self.ordered_paths = list(signatures)
        self.images = {
            key: image for key, image in self.images.items() if signatures.get(image.path) == image.signature
        }
        unchanged_paths = {image.path for image in self.images.values()}
        new_paths = [path for path in signatures if path not in unchanged_paths]
        for path in random.Random(0).sample(new_paths, len(new_paths)):
            image = QueryImage(next(self._ids), path, os.path.basename(path), signatures[path])
            self.images[image.id] = image
        modified_count = len(previous_paths.intersection(new_paths))
        return ChangeCounts(len(new_paths) - modified_count, len(previous_paths - signatures.keys()), modified_count)
