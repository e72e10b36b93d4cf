"""Compares the data in each plot with a reference computation."""

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy import special, stats
from scipy.spatial.distance import cdist

import fsljax
from fsljax.cli.parser import PLOTS
from fsljax.plots import attention, base_classes, curves, gradcam, tsne
from fsljax.plots.episode import sample_plot_episode
from fsljax.serialization import run_directory

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def train_split(class_directories):
    return fsljax.open_data(class_directories).split("train")


def l2_normalize(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def compute_head_probabilities(model, images):
    features = l2_normalize(model.embed(images, tuned=False))
    proxies = l2_normalize(model.variables["params"]["head"]["proxies"].T)
    return special.softmax(20 * features @ proxies.T, axis=1)


def get_heat_maps(figure):
    return np.array([axes.images[1].get_array() for axes in figure.axes if len(axes.images) == 2])


@pytest.mark.parametrize("kind", PLOTS)
def test_plot_command_writes_png(renet_workdir, cli, tmp_path, kind):
    assert cli("plot", kind, "--model", renet_workdir, "--out", tmp_path / "plot.png").status == 0
    assert Image.open(tmp_path / "plot.png").format == "PNG"


def test_entropy_histogram_matches_head_probabilities(trained_workdir, train_split):
    model = fsljax.load(trained_workdir)
    entropies = stats.entropy(compute_head_probabilities(model, train_split.pictures()), axis=1)
    expected, _ = np.histogram(entropies, 40, (0, np.log(8)))
    heights = [bar.get_height() for bar in base_classes.plot_entropy(model, train_split, 0).axes[0].patches]
    assert np.abs(heights - expected).sum() <= 2


def test_top3_shows_the_most_probable_classes(trained_workdir, train_split):
    model = fsljax.load(trained_workdir)
    episode = sample_plot_episode(train_split, 1, 0)
    bar_axes = base_classes.plot_top3(model, train_split, 0).axes[1::4]
    probabilities = compute_head_probabilities(model, train_split.pictures(episode.support))
    expected_names = np.array(train_split.classes)[probabilities.argsort(axis=1)[:, :-4:-1]]
    assert [[text.get_text().split()[0] for text in axes.texts] for axes in bar_axes] == expected_names.tolist()
    widths = [[bar.get_width() for bar in axes.patches] for axes in bar_axes]
    np.testing.assert_allclose(widths, -np.sort(-probabilities)[:, :3], atol=1e-4)


def test_tsne_nearest_neighbors_have_the_same_class(trained_workdir, train_split):
    figure = tsne.plot_tsne(fsljax.load(trained_workdir), train_split, 0)
    points_by_class = [collection.get_offsets() for collection in figure.axes[0].collections]
    points = np.concatenate(points_by_class)
    labels = np.arange(5).repeat(len(points_by_class[0]))
    nearest_neighbors = cdist(points, points).argsort(axis=1)[:, 1]
    assert (labels[nearest_neighbors] == labels).mean() > 0.95


def test_curves_match_logged_metrics(trained_workdir):
    figure = curves.plot_curves(trained_workdir)
    lines = {line.get_label(): line.get_xydata().tolist() for axes in figure.axes for line in axes.lines}
    records = run_directory.read_metrics(trained_workdir)
    for name, label in (("loss", "total"), ("val_accuracy", "validation episodes")):
        assert lines[label] == [[record["step"], record[name]] for record in records if name in record]


def test_attention_maps_pair_each_support_image_with_its_query(renet_workdir, train_split):
    model = fsljax.load(renet_workdir)
    episode = sample_plot_episode(train_split, 1, 0)
    heat_maps = get_heat_maps(attention.plot_attention(model, train_split, 0))
    encode = model.get_encoder("maps").function
    support = encode(train_split.pictures(episode.support))[3:4, 1]
    query = encode(train_split.pictures(episode.queries))[3:4, 1]
    match = model.network.apply(model.variables, method=lambda bound: bound.head.match(support, jnp.eye(1), query))
    np.testing.assert_allclose(
        heat_maps[[3, 8]], [match.support_attention[0, 0], match.query_attention[0, 0]], atol=1e-3
    )


def test_gradcam_localizes_the_class():
    feature_map = np.tile(np.float32([0, 1, 1]), (3, 3, 1))
    feature_map[1, 2] = 5, 0, 0
    heat_map = np.asarray(gradcam.compute_gradcam(feature_map, jnp.eye(3), 0))
    assert heat_map[1, 2] > 0
    assert np.count_nonzero(heat_map) == 1


def test_invalid_plot_arguments_write_no_file(trained_workdir, cli, tmp_path):
    assert cli("plot", "attention", "--model", trained_workdir, "--out", tmp_path / "a.png").assert_error("RENet")
    assert cli("plot", "curves", "--model", trained_workdir, "--out", tmp_path / "a.docx").assert_error("docx")
    assert not list(tmp_path.iterdir())
