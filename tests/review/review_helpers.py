"""Utilities that the review tests share."""

import json
import subprocess
import sys
import time
import urllib.error
import urllib.request

import numpy as np
from samples import make_distinct_images, read_directory_contents, write_class_images

from fsljax.backbones.pixels import Pixels
from fsljax.model import Model
from fsljax.review import view
from fsljax.review.fitting import ClassifierOptions
from fsljax.review.session import LabelRequest, ReviewSession
from fsljax.review.settings import STATE_DIRECTORY_NAME
from fsljax.review.support_directory import SupportDirectory
from fsljax.serialization.descriptions import Network
from fsljax.transforms.preprocess import Preprocessing

TIMEOUT_SECONDS = 120
CLASS_NAMES = ["ant", "bee", "cow"]
# Its features are the pixels, so it needs no training and compiles quickly.
PIXEL_MODEL = Model(Network(Pixels()), {}, Preprocessing(16, 16, (0.5,) * 3, (0.25,) * 3, "bicubic"))
PIXEL_OPTIONS = ClassifierOptions(PIXEL_MODEL, "tuned", None, 0.1)


def write_images(root, query_count=6, example_count=0):
    """Writes 3 classes. Each file name starts with the index of its class."""
    for label, name in enumerate(CLASS_NAMES):
        images = make_distinct_images(50 + label, query_count + example_count)
        write_class_images(root / "photos", images[:query_count], f"{label}-{{}}.png")
        if example_count:
            write_class_images(root / "examples" / name, images[query_count:], f"{label}-example{{}}.png")


def open_support(root, query_paths=()):
    return SupportDirectory(str(root / "examples"), query_paths, str(root / "sorted"))


def open_session(root, options=PIXEL_OPTIONS):
    query_paths = [str(root / "photos")]
    return ReviewSession(open_support(root, query_paths), query_paths, options)


def list_examples(root):
    return sorted(path.relative_to(root / "examples").as_posix() for path in root.glob("examples/[!.]*/[!.]*"))


def read_user_files(root):
    return {
        path: data for path, data in read_directory_contents(root).items() if STATE_DIRECTORY_NAME not in path.parts
    }


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := predicate()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def get_idle_state(session):
    assert session.wait_until_idle(TIMEOUT_SECONDS)
    assert not session.pipeline.errors
    return view.build_state(session)


def get_cards(state):
    """Returns the state's cards by file name, each with the key of its group. A query hides an example of its name."""
    group_keys = {card_id: group["key"] for group in state["groups"] for card_id in group["ids"]}
    rows = (dict(zip(state["cards"], row, strict=True)) for row in zip(*state["cards"].values(), strict=True))
    return {row["name"]: row | {"group": group_keys[row["id"]]} for row in reversed(list(rows))}


def label_images(session, labels_by_name):
    cards = get_cards(get_idle_state(session))
    requests = [LabelRequest(cards[name]["id"], label, cards[name]["label"]) for name, label in labels_by_name.items()]
    return session.assign_labels(requests, create_class=True)


def undo_last(session):
    return session.undo(session.history.undo_stack[-1].id)


def redo_last(session):
    return session.redo(session.history.redo_stack[-1].id)


def add_noise(image, seed):
    """Returns a near duplicate of `image`."""
    return (image + np.random.RandomState(seed).randint(-1, 2, image.shape)).clip(0, 255).astype(np.uint8)


class Client:
    def __init__(self, url):
        self.url = url
        self._base_url, _, self._query = url.partition("?")

    def request(self, path, body=None, query=None, **headers):
        """Returns the status code and the body of the response."""
        url = f"{self._base_url}{path}?{self._query if query is None else query}"
        request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def get_state(self):
        return json.loads(self.request("state")[1])

    def get_idle_state(self):
        return wait_until(lambda: not (state := self.get_state())["isBusy"] and state)


class ServerProcess(Client):
    """`fsljax review` in a subprocess."""

    def __init__(self, root, *arguments):
        command = [sys.executable, "-m", "fsljax.main", "review", "--support=examples", "photos", "--no-browser"]
        self.process = subprocess.Popen([*command, *map(str, arguments)], cwd=root, stdout=subprocess.PIPE, text=True)
        super().__init__(self.process.stdout.readline().strip())

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
