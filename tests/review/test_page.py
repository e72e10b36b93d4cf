"""The review page in Chromium, with mouse and keyboard input mixed."""

import contextlib
import csv
import os
import shutil
import socket
import threading

import pytest
import uvicorn
from review_helpers import (
    PIXEL_OPTIONS,
    TIMEOUT_SECONDS,
    Client,
    ServerProcess,
    get_cards,
    label_images,
    list_examples,
    open_session,
    wait_until,
    write_images,
)
from samples import read_directory_contents

import fsljax
from fsljax.review.app import build_app
from fsljax.review.watcher import watch_files

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
pytestmark = pytest.mark.slow

MARKUP_NAME = '<img src=x onerror="document.title=1">'


class ReviewPage:
    def __init__(self, page, client, root):
        self.page = page
        self.client = client
        self.root = root
        self.press = page.keyboard.press
        client.get_idle_state()
        page.goto(client.url)
        self.wait_until_idle()

    def wait_until_idle(self):
        """Waits until the grid displays the server's final state."""
        grid = self.page.locator("#grid")
        wait_until(lambda: grid.get_attribute("data-version") == str(self.client.get_idle_state()["version"]))

    def get_card(self, name):
        return self.page.locator(f"#image-{get_cards(self.client.get_state())[name]['id']}")

    def click_image(self, name):
        self.get_card(name).locator("img").click()

    def submit_name(self, name):
        self.page.fill("#name", name)
        self.press("Enter")

    def expect_text(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text)

    def expect_label_count(self, count):
        self.expect_text("#status", f" {count} labelled")

    def expect_selected_count(self, count):
        expect(self.page.locator(".card[aria-selected=true]")).to_have_count(count)

    def flush_commands(self):
        """Commands run in sequence, so all earlier ones have finished once this one has."""
        self.press("e")
        expect(self.page.locator("#viewer")).to_be_visible()
        self.press("Escape")
        expect(self.page.locator("#viewer")).to_be_hidden()

    def list_labels(self):
        return [path for path in list_examples(self.root) if "example" not in path]


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium")
    if not executable:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS / 4)
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1300, "height": 1900})
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


@pytest.fixture
def session(tmp_path):
    write_images(tmp_path, query_count=8, example_count=3)
    with contextlib.closing(open_session(tmp_path, PIXEL_OPTIONS)) as session, watch_files(session):
        yield session


@pytest.fixture
def review(page, session, tmp_path):
    """The page of a server that runs in this process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(build_app(session, "secret"), log_level="error", ws="none"))
        client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}/?token=secret")
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield ReviewPage(page, client, tmp_path)
        finally:
            server.should_exit = True
            thread.join()


def test_from_no_examples_to_sorted_directories(page, tmp_path, cli, tiny_model_directory, request):
    write_images(tmp_path)
    (tmp_path / "photos/0-0.png").rename(tmp_path / "photos" / f"0-{MARKUP_NAME}.png")
    (tmp_path / "photos/broken.jpg").write_text("no")
    original_files = read_directory_contents(tmp_path / "photos")
    server = ServerProcess(tmp_path, "--model", tiny_model_directory)
    request.addfinalizer(server.kill)
    review = ReviewPage(page, server, tmp_path)
    state = server.get_state()
    first_ids = state["groups"][0]["ids"][:3]
    assert {name[0] for name, card in get_cards(state).items() if card["id"] in first_ids} == {"0", "1", "2"}

    for count, (name, label) in enumerate([("0-1.png", "=ant"), ("1-1.png", MARKUP_NAME), ("2-1.png", "cow")], 1):
        review.click_image(name)
        review.press("l")
        review.submit_name("../out")
        review.expect_text("#prompt-error", "cannot contain a slash")
        review.submit_name(label)
        review.expect_label_count(count)
    review.wait_until_idle()
    assert review.list_labels() == [f"{MARKUP_NAME}/1-1.png", "=ant/0-1.png", "cow/2-1.png"]
    expect(review.get_card("1-4.png")).to_contain_text(f"% {MARKUP_NAME}")
    assert review.get_card("broken.jpg").get_attribute("title").startswith("photos/broken.jpg: empty, damaged")

    page.get_by_label(f"Change {MARKUP_NAME}").click()
    review.submit_name("bee")
    review.get_card("1-2.png").get_by_label("Label as bee").click()
    review.expect_label_count(4)
    review.click_image("2-2.png")
    review.click_image("2-3.png")
    review.press("1")
    review.expect_label_count(6)
    assert {"=ant/2-2.png", "=ant/2-3.png", "bee/1-1.png", "bee/1-2.png"} < set(review.list_labels())
    review.press("u")
    review.expect_label_count(4)

    review.get_card("2-5.png").locator("img").dblclick()
    expect(page.locator("#nearest figcaption").first).to_have_text("cow")
    page.wait_for_function("() => document.getElementById('enlarged').naturalWidth === 40")
    review.press("0")
    review.expect_label_count(5)
    review.press("Escape")

    page.click("#copy")
    review.expect_text("#message", "Copied 18")
    for selector, name in (("#csv", "labels.csv"), ("#save", "saved")):
        with page.expect_download() as download:
            page.click(selector)
        download.value.save_as(tmp_path / name)
    lines = (tmp_path / "labels.csv").read_text().splitlines()
    rows = {os.path.basename(row["path"]): row for row in csv.DictReader(lines)}
    assert [rows[name]["label"] for name in ("0-2.png", "1-5.png", "2-5.png")] == ["'=ant", "bee", "_none"]
    assert (tmp_path / "sorted/_none/2-5.png").exists() and (tmp_path / "sorted/bee/1-2.png").exists()
    query = tmp_path / "photos/1-5.png"
    output = cli("predict", "--model", tiny_model_directory, "--support", tmp_path / "examples", query, "--json").json
    expected_scores = output["predictions"][0]["scores"]
    assert float(rows["1-5.png"]["probability"]) == pytest.approx(expected_scores["bee"], abs=1e-4)
    probabilities = fsljax.FewShotClassifier.load(tmp_path / "saved").predict_proba([query])[0]
    assert probabilities == pytest.approx(list(expected_scores.values()), abs=1e-4)

    server.kill()
    review.expect_text("#errors", "has stopped")
    page.click("#dismiss")
    page.wait_for_timeout(1000)
    expect(page.locator("#errors")).to_be_hidden()
    port = server.url.split(":")[2].partition("/")[0]
    restarted = ServerProcess(tmp_path, "--model", tiny_model_directory, f"--port={port}")
    request.addfinalizer(restarted.kill)
    assert restarted.get_idle_state()["labelledCount"] == 5
    review.expect_text("#errors", "address has changed")
    assert page.title().startswith("Review")
    assert read_directory_contents(tmp_path / "photos") == original_files


def test_enter_and_space_do_not_repeat_a_clicked_button(review, page):
    review.click_image("0-0.png")
    page.locator("#choices").get_by_text("cow").click()
    review.expect_text("#message", "Labelled 1 photo as “cow”")
    page.click("#undo")
    review.expect_text("#message", "Undid labelling 1 photo")
    review.press("Home")
    review.press("Space")
    review.expect_selected_count(1)
    name = page.locator(".card.current").get_attribute("title")
    expected_label = page.locator(".card.current .caption").inner_text().split()[-1]
    review.press("Enter")
    review.expect_label_count(1)
    assert review.list_labels() == [f"{expected_label}/{name}"]

    page.locator("#choices").get_by_text("None of them").click()
    review.expect_label_count(2)
    review.press("Enter")
    review.expect_label_count(3)
    assert sum(path.startswith("_none/") for path in review.list_labels()) == 1
    review.press("Control+z")
    review.expect_label_count(2)
    page.click("#redo")
    review.expect_text("#message", "Redid labelling")


def test_held_key_and_double_click_label_one_image(review, page):
    for _ in range(5):
        page.keyboard.down("1")
    page.keyboard.up("1")
    review.flush_commands()
    assert len(review.list_labels()) == 1
    page.locator(".card.current .confirm").dblclick(delay=150)
    review.flush_commands()
    assert len(review.list_labels()) == 2


def test_range_starts_at_the_cursor_and_can_shrink(review):
    review.click_image("0-0.png")
    review.press("2")
    review.expect_label_count(1)
    review.wait_until_idle()
    for key, expected_count in (("Right", 2), ("Right", 3), ("Left", 2), ("Left", 1)):
        review.press(f"Shift+Arrow{key}")
        review.expect_selected_count(expected_count)


def test_hidden_selection_is_labelled_only_with_consent(review, page):
    page.set_viewport_size({"width": 800, "height": 600})
    page.reload()
    review.wait_until_idle()
    review.press("Space")
    review.press("End")
    page.locator(".card.current img").click()
    name = page.locator(".card.current").get_attribute("title")
    review.press("1")
    review.expect_text("#prompt", "1 selected photo is out of view")
    assert not review.list_labels()
    review.press("Enter")
    review.expect_label_count(1)
    assert review.list_labels() == [f"ant/{name}"]


def test_viewer_names_the_class_that_enter_saves(review, page):
    review.get_card("1-0.png").locator("img").dblclick()
    review.expect_text("#viewer-choices", "Confirm as bee")
    review.expect_text("#viewer-title", "% bee")
    review.press("Enter")
    review.expect_text("#viewer-message", "as “bee”")
    page.locator("#viewer-choices").get_by_text("None of them").click()
    review.expect_label_count(2)
    review.press("Enter")
    review.expect_label_count(3)
    assert "bee/1-0.png" in review.list_labels()
    assert sum(path.startswith("_none/") for path in review.list_labels()) == 1


def test_class_edits_keep_the_shortcuts(review, page):
    page.click("#add")
    review.submit_name("aardvark")
    review.expect_text("#message", "Added")
    review.click_image("0-0.png")
    review.press("1")
    review.expect_label_count(1)
    assert review.list_labels() == ["ant/0-0.png"]

    page.get_by_label("Change ant").click()
    page.get_by_text("Merge into…").click()
    page.locator("#prompt").get_by_text("cow").click()
    review.expect_text("#message", "Merged “ant” into “cow”")
    page.get_by_label("Change aardvark").click()
    page.get_by_text("Delete class").click()
    review.expect_text("#message", "Deleted")
    review.click_image("0-1.png")
    review.press("3")
    review.expect_label_count(2)
    assert review.list_labels() == ["cow/0-0.png", "cow/0-1.png"]


def test_groups_are_confirmed_until_no_image_is_left(review, page):
    page.get_by_text("Confirm all 12").click()
    review.expect_label_count(12)
    review.press("End")
    review.press("n")
    expect(page.locator(".card.current .caption")).to_contain_text("%")
    review.wait_until_idle()
    page.get_by_text("Confirm all 12").click()
    review.expect_text("#advice", "Every photo has your label")
    review.press("n")
    review.expect_text("#message", "No photo is waiting")


def test_page_follows_other_tabs_and_the_disk(review, page, session, tmp_path):
    review.click_image("0-0.png")
    review.expect_selected_count(1)
    label_images(session, {"0-0.png": "bee"})
    review.expect_label_count(1)
    review.press("Enter")
    review.expect_text("#errors", "Nothing was labelled")
    assert review.list_labels() == ["bee/0-0.png"]
    expect(review.get_card("0-0.png")).to_contain_text("✓ bee")

    card = review.get_card("1-0.png")
    (tmp_path / "photos/1-0.png").unlink()
    review.expect_text("#message", "1 photo removed")
    expect(card).to_have_count(0)


def test_controls_and_a_whole_card_fit_small_windows(review, page):
    for width, height in ((1280, 800), (390, 760), (740, 360)):
        page.set_viewport_size({"width": width, "height": height})
        review.press("Home")
        for selector in (".card.current", ".card.current .confirm", ".group >> nth=0", "#copy", "#message"):
            expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
        buttons = page.locator(".actions button, .toolbar button, #choices button")
        assert buttons.evaluate_all("buttons => buttons.every(button => button.scrollWidth <= button.clientWidth)")
