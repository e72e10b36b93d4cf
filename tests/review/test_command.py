"""`fsljax review` as a process, over HTTP."""

import json

import psutil
import pytest
from review_helpers import CLASS_NAMES, ServerProcess, get_cards, write_images
from samples import read_directory_contents

pytestmark = pytest.mark.slow


@pytest.fixture
def start_server(tmp_path):
    servers = []

    def start(*arguments):
        servers.append(ServerProcess(tmp_path, *arguments))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


def test_server_requires_its_token_and_serves_only_the_images(start_server, tiny_model_directory, tmp_path):
    write_images(tmp_path)
    server = start_server("--model", tiny_model_directory)
    state = server.get_idle_state()
    expected_files = read_directory_contents(tmp_path)
    connections = psutil.Process(server.process.pid).net_connections()
    assert [entry.laddr.ip for entry in connections if entry.status == "LISTEN"] == ["127.0.0.1"]
    assert server.request("image/0")[1].startswith(b"\xff\xd8")

    for path in ("", "app.js", "state", "image/0", "labels.csv"):
        assert server.request(path, query="")[0] == server.request(path, query="token=%C3%A9")[0] == 403
        assert server.request(path, Host="other.example")[0] == 400
    assert server.request("add_class", {"name": "cat"}, query="")[0] == 403
    for path in ("image/18", "image/-1", "image/..%2F..%2Fphotos%2F0-0.png", "../photos/0-0.png", "labels.csv"):
        assert server.request(path)[0] in (400, 404)
    invalid_name = {"labels": [["0", "../cat", None]], "create_class": True}
    for body in (invalid_name, {"labels": [[0, "cat"]]}, {"labels": 3}, {"other": 1}, []):
        assert server.request("label", body)[0] == 400
    assert server.request("label", {"labels": [["-1", "cat", None]], "create_class": True})[0] == 409
    assert server.request("add_class", {"name": 3})[0] == 400
    assert server.request("undo", {"transaction_id": None})[0] == server.request("finetune", {})[0] == 400
    assert read_directory_contents(tmp_path) == expected_files
    assert server.get_idle_state()["cards"] == state["cards"]


def test_finetune_copy_save_and_reopen(start_server, tiny_model_directory, tmp_path, cli):
    write_images(tmp_path, example_count=3)
    server = start_server("--model", tiny_model_directory)
    server.get_idle_state()
    assert json.loads(server.request("finetune", {})[1])["finetuning"] is not None
    state = server.get_idle_state()
    cards = get_cards(state)
    assert state["finetuningText"].startswith(("Fine-tuned", "Fine-tuning did not clearly help"))
    assert not state["problems"]
    assert all(card["predicted"] == CLASS_NAMES[int(name[0])] for name, card in cards.items())
    (tmp_path / "saved").write_bytes(server.request("classifier.fsl")[1])

    for previous_label, label in ((None, "ant"), ("ant", "bee")):
        server.request("label", {"labels": [[cards["0-0.png"]["id"], label, previous_label]]})
        assert server.request("copy", {})[0] == 200
        assert [path.parent.name for path in tmp_path.glob("sorted/*/0-0.png")] == [label]
    server.process.terminate()
    assert server.process.wait(30) == 0

    reopened = get_cards(start_server("--model=saved", "--support=empty").get_idle_state())
    assert all(reopened[name]["predicted"] == card["predicted"] for name, card in cards.items())
    saved, queries = tmp_path / "saved", tmp_path / "photos"
    assert cli("review", "--support", saved, queries).assert_error("--model")
    assert cli("review", "--support", tmp_path / "empty", "--model", saved, "--size=32", queries).assert_error("--size")
