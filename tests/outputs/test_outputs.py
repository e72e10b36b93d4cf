"""Output options replace only fsljax's own files, and render file and class names safely."""

import contextlib
import io
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import make_distinct_images, read_directory_contents, write_class_images

from fsljax import UserError, files
from fsljax.main import main
from fsljax.outputs import contact_sheet
from fsljax.outputs.guard import OutputFile, guard_outputs
from fsljax.plots import confusion, fonts
from fsljax.prediction.resolution import get_resolution_advice
from fsljax.prediction.results import Prediction


@pytest.fixture
def commands(predict_arguments, tmp_path, monkeypatch):
    """For each output option, the command that precedes it."""
    monkeypatch.setenv("HOME", str(tmp_path))
    write_class_images(tmp_path / "check/tea", make_distinct_images(52, 5)[4:])
    score_command = ["score", *predict_arguments[1:-1], "check"]
    embed_command = ["embed", *predict_arguments[1:3], "photos"]
    return {
        "--sheet": predict_arguments,
        "--save": predict_arguments,
        "--confusion": score_command,
        "--out": embed_command,
    }


@pytest.mark.parametrize("option", ["--sheet", "--save", "--confusion", "--out"])
def test_user_files_are_never_overwritten(commands, cli, tmp_path, option):
    Image.new("RGB", (8, 8)).save("thesis.pdf")
    Path("link.png").symlink_to("photos/day0/1.png")
    before = read_directory_contents(tmp_path)
    for path in ("~/photos/day0/0.png", "missing/../examples/tea/0.png", "link.png", "thesis.pdf"):
        cli(*commands[option], f"{option}={path}").assert_error("overwritten")
    cli(*commands[option], f"{option}=thesis.pdf/new.png").assert_error("not a directory")
    assert read_directory_contents(tmp_path) == before


@pytest.mark.parametrize(
    ("option", "name"), [("--sheet", "a.png"), ("--sheet", "a.pdf"), ("--confusion", "a.png"), ("--out", "a.npz")]
)
def test_earlier_output_is_replaced_unless_the_user_modified_it(commands, cli, option, name):
    command = [*commands[option], f"{option}=~/{name}"]
    assert cli(*command).status == 0
    shutil.rmtree(files.get_cache_directory() / "outputs")
    assert cli(*command).status == 0
    modified_bytes = Path(name).read_bytes() + b"\n"
    Path(name).write_bytes(modified_bytes)
    cli(*command).assert_error("unmodified")
    assert Path(name).read_bytes() == modified_bytes


def test_two_outputs_cannot_share_a_path(commands, cli, tmp_path):
    before = read_directory_contents(tmp_path)
    cli(*commands["--save"], "--save=x.png", "--sheet=~/x.png").assert_error("--save", "--sheet")
    cli(*commands["--confusion"], "--confusion=x.png", "--sheet=./x.png").assert_error("--confusion", "--sheet")
    cli(*commands["--save"], "--save=x", "--copy-to=x/sorted").assert_error("--save", "--copy-to")
    cli(*commands["--save"], "--copy-to=~/examples").assert_error("--support")
    assert read_directory_contents(tmp_path) == before


def test_guard_recognises_any_format_by_its_hash(tmp_path):
    output = OutputFile("--out", tmp_path / "program", "export")
    for content in (b"first", b"second"):
        with guard_outputs(output):
            files.write_bytes(output.path, content)
    os.mkfifo(tmp_path / "pipe")
    for other in (output._replace(kind="plot"), output._replace(path=tmp_path / "pipe")):
        with pytest.raises(UserError, match="overwritten"), guard_outputs(other):
            files.write_bytes(other.path, b"third")
    assert output.path.read_bytes() == b"second"


def test_failed_copy_sets_the_exit_status_after_printing(predict_arguments, cli):
    Path("sorted").mkdir()
    Path("sorted/tea").write_text("a file")
    outcome = cli(*predict_arguments, "--copy-to=sorted", "--unsure=0")
    outcome.assert_error("photos/day2/0.png")
    assert "photos/day0/0.png" in outcome.out
    assert len(list(Path("sorted").glob("*/*"))) == 4


def test_csv_is_utf8_in_any_locale(predict_arguments):
    os.rename("examples/tea", "examples/чай")
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1251")) as stdout:
        assert main([*map(str, predict_arguments), "--csv"]) == 0
    assert ",чай,".encode() in stdout.buffer.getvalue()


def test_control_characters_never_reach_the_terminal(predict_arguments, cli):
    name = "\x1b]0;title\x07\x9b2J"
    shutil.copy("photos/day0/0.png", f"photos/{name}.png")
    for path in (f"photos/{name}.jpg", f"photos/{name}.txt", f"examples/tea/{name}.txt"):
        Path(path).write_text("not an image")
    commands = [
        predict_arguments,
        [*predict_arguments, "--csv"],
        [*predict_arguments, f"--support={name}"],
        ["data", "examples"],
        ["data", "examples", name],
    ]
    for outcome in (cli(*command) for command in commands):
        assert "\\u001b]0;title" in outcome.out + outcome.err
        assert not set("\x1b\x07\x9b") & set(outcome.out + outcome.err)


@pytest.mark.parametrize("classes", [["猫", "犬"], ["고양이", "강아지"], ["कमल", "नयन"]])
def test_classes_without_a_font_are_distinguishable(tmp_path, monkeypatch, classes):
    monkeypatch.setattr(fonts, "_list_fonts", lambda: [fonts.DEFAULT_FONT])
    missing_path = str(tmp_path / "deleted.png")
    pages = [contact_sheet.draw_page([Prediction(missing_path, classes, row, "")]) for row in np.eye(2)]
    assert pages[0].tobytes() != pages[1].tobytes()
    figure = confusion.plot_confusion_matrix(classes, [[1, 0], [0, 1]])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        figure.draw_without_rendering()
    assert [label.get_text()[:5] for label in figure.axes[0].get_yticklabels()] == ["#1 \\u", "#2 \\u"]


def test_fallback_font_covers_glyphs_that_the_default_lacks():
    text, font_path = fonts.make_drawable("\N{CIRCLED LATIN CAPITAL LETTER A}")  # matplotlib ships it in STIX
    assert text == "\N{CIRCLED LATIN CAPITAL LETTER A}" and font_path != fonts.DEFAULT_FONT


@pytest.mark.parametrize(
    ("size", "accuracy", "expected"),
    [
        ((100, 600), None, "100x600 px (aspect ratio 6.0:1)"),
        ((400, 300), 50, "downscaling it 12 times"),
        ((400, 300), None, None),
        ((600, 100), 95, None),
        ((64, 48), 50, None),
    ],
)
def test_resolution_advice(tmp_path, size, accuracy, expected):
    path = tmp_path / "0.png"
    Image.new("RGB", size).save(path)
    advice = get_resolution_advice([str(path)], 32, accuracy)
    if expected is None:
        assert advice is None
    else:
        assert expected in advice


def test_score_reports_the_aspect_ratio_when_accuracy_is_low(predict_arguments, cli, tmp_path):
    write_class_images(tmp_path / "check/tea", [np.tile(make_distinct_images(50, 1)[0], (1, 5, 1))])
    write_class_images(tmp_path / "check/=1+1", [np.tile(make_distinct_images(50, 1)[0], (1, 5, 1))])
    assert "200x40 px (aspect ratio 5.0:1)" in cli("score", *predict_arguments[1:-1], "check").err
