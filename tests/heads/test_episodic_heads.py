"""A contract test for the heads that train on episodes, and a reference implementation of each."""

import functools
import json
import os
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from samples import TINY_OVERRIDES
from scipy.signal import correlate
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax
from sklearn.linear_model import Ridge
from variants import EPISODIC_HEADS, make_pattern_split

import fsljax
from fsljax.backbones import Conv4
from fsljax.config.recipes import get_preprocessing
from fsljax.heads import HEADS
from fsljax.methods import METHODS
from fsljax.methods.base import TrainingContext
from fsljax.network import Network
from fsljax.serialization import descriptions, run_directory

CLASSES = np.array([0, 0, 1, 2, 2, 2])
LABELS = np.eye(3, dtype=np.float32)[CLASSES]
IMAGES = np.random.RandomState(0).normal(size=(10, 4, 4, 3)).astype(np.float32)
HEAD_ATTRIBUTES = {"maml": {"inner_steps": 2, "inner_rate": 0.1}}


@functools.cache
def build_head(name, **attributes):
    """Return the network, random variables, the classifier, 6 encoded support images and 4 encoded queries."""
    network = Network(Conv4(widths=(4,), pools=1), HEADS[name](**HEAD_ATTRIBUTES.get(name, {}), **attributes))
    rng = np.random.RandomState(1)
    shapes = jax.eval_shape(network.init, jax.random.key(0), IMAGES)
    variables = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32), shapes)
    variables["batch_stats"] = jax.tree.map(np.exp, variables["batch_stats"])
    variables["params"]["encoder"]["conv1"]["bias"] += 1
    inputs = np.asarray(jax.jit(functools.partial(network.apply, method="encode"))(variables, IMAGES))
    return network, variables, network.classifiers(variables)[name], inputs[:6], inputs[6:]


def run_head(name):
    """Return the logits, and the head's parameters, support set and queries in float64."""
    _, variables, classifier, support, queries = build_head(name)
    params = jax.tree.map(np.float64, variables["params"].get("head", {}))
    return np.asarray(classifier(support, LABELS, queries)), params, np.float64(support), np.float64(queries)


def compute_class_means(support):
    return np.stack([support[label == CLASSES].mean(axis=0) for label in range(3)])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", EPISODIC_HEADS)
def test_logits_ignore_order_other_queries_and_unlabelled_support(name):
    network, _, classifier, support, queries = build_head(name)
    masked_labels = LABELS * (np.arange(6) > 0)[:, None]
    support_order = [3, 1, 5, 0, 2, 4]
    class_order = [2, 0, 1]
    log_probabilities = log_softmax(classifier(support, masked_labels, queries), axis=1)
    other_support = np.concatenate([-support[:1], support[1:]])
    other_queries = np.concatenate([queries[:2], 9 * queries[:2]])
    other_logits = classifier(other_support[support_order], masked_labels[support_order][:, class_order], other_queries)
    assert_close(log_softmax(other_logits, axis=1)[:2], log_probabilities[:2, class_order])
    assert np.ptp(log_probabilities, axis=1).min() > 1e-4
    assert classifier.pool(support).ndim == 2
    assert descriptions.restore_network(json.loads(json.dumps(descriptions.describe_network(network)))) == network


def test_protonet_and_meta_baseline():
    logits, _, support, queries = run_head("protonet")
    assert_close(logits, -cdist(queries, compute_class_means(support), "sqeuclidean"))
    logits, params, support, queries = run_head("meta_baseline")
    assert_close(logits, 10 * np.exp(params["scale"]) * (1 - cdist(queries, compute_class_means(support), "cosine")))


def test_matching():
    logits, params, support, queries = run_head("matching")
    attention = softmax(10 * np.exp(params["scale"]) * (1 - cdist(support, queries, "cosine")), axis=0)
    assert_close(log_softmax(logits, axis=1), log_softmax(np.log(compute_class_means(attention).T), axis=1))


@pytest.mark.parametrize("feature_count", [16, 3], ids=["dual", "primal"])
def test_r2d2(feature_count):
    _, params, support, queries = run_head("r2d2")
    support, queries = support[:, :feature_count], queries[:, :feature_count]
    ridge = Ridge(50 * np.exp(params["penalty"]), fit_intercept=False).fit(np.c_[support, np.ones(6)], LABELS)
    logits = build_head("r2d2")[2](np.float32(support), LABELS, np.float32(queries))
    assert_close(logits, 10 * np.exp(params["scale"]) * ridge.predict(np.c_[queries, np.ones(4)]))


def test_relation():
    logits, params, support, queries = run_head("relation")

    def apply_block(x, name):
        layer = params[name]
        statistics = build_head("relation")[1]["batch_stats"]["head"][name]
        kernels = np.moveaxis(layer["kernel"], -1, 0)
        padded = np.pad(x, [(1, 1), (1, 1), (0, 0)])
        y = np.dstack([correlate(padded, kernel, "valid") for kernel in kernels])
        y = (y - statistics["mean"]) / np.sqrt(statistics["variance"] + 1e-5) * layer["scale"] + layer["bias"]
        return y.clip(0).max(axis=(0, 1), keepdims=True)

    def compute_relation_score(pair):
        hidden = (
            apply_block(apply_block(pair, "conv1"), "conv2").ravel() @ params["hidden"]["kernel"]
            + params["hidden"]["bias"]
        )
        return (hidden.clip(0) @ params["out"]["kernel"] + params["out"]["bias"]).item()

    assert_close(
        logits,
        [
            [compute_relation_score(np.dstack([mean, query])) for mean in compute_class_means(support)]
            for query in queries
        ],
    )


def test_feat():
    logits, params, support, queries = run_head("feat")
    x = compute_class_means(support)
    query, key, value = (x @ params[name]["kernel"] for name in ("query", "key", "value"))
    x = x + softmax(query @ key.T / 4, axis=1) @ value @ params["out"]["kernel"] + params["out"]["bias"]
    x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * params["norm"]["scale"] + params["norm"]["bias"]
    assert_close(logits, -cdist(queries, x, "sqeuclidean") / 1.6)


def test_frn():
    logits, params, support, queries = run_head("frn")

    def compute_reconstruction_error(query, class_features):
        ridge = Ridge(len(class_features) / 4 * np.exp(params["penalty"]), fit_intercept=False).fit(
            class_features.T, query.T
        )
        return np.square(np.exp(params["gain"]) * ridge.predict(class_features.T).T - query).sum(axis=1).mean()

    errors = [
        [
            compute_reconstruction_error(query.reshape(4, 4), support[label == CLASSES].reshape(-1, 4))
            for label in range(3)
        ]
        for query in queries
    ]
    assert_close(logits, -20 * np.exp(params["scale"]) * np.array(errors))


@pytest.fixture(scope="module")
def easyfsl():
    """Installed with --no-deps. It imports torchvision only for its ResNets, which are not compared here."""
    if not os.environ.get("CI"):
        for package in ("torch", "easyfsl"):
            pytest.importorskip(package)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torchvision.models.resnet", mock.MagicMock())
        import easyfsl.methods
        import easyfsl.modules
    return easyfsl


@pytest.mark.parametrize("name", ["protonet", "meta_baseline", "matching", "feat", "relation"])
def test_logits_match_easyfsl_on_the_same_weights(name, easyfsl):
    methods = easyfsl.methods
    torch = pytest.importorskip("torch")
    nn = torch.nn
    logits, params, support, queries = run_head(name)

    def load_weights(layer, **arrays):
        layer.load_state_dict({key: torch.tensor(np.float32(x)) for key, x in arrays.items()}, strict=False)
        return layer

    def run_easyfsl(reference, queries=queries):
        inputs = [torch.tensor(np.moveaxis(x, -1, 1)).float().contiguous() for x in (support, queries)]
        reference.eval().process_support_set(inputs[0], torch.tensor(CLASSES))
        return reference(inputs[1]).detach().numpy()

    if name == "protonet":  # easyfsl's distances are not squared
        assert_close(logits, -(run_easyfsl(methods.PrototypicalNetworks()) ** 2))
    elif name == "meta_baseline":
        assert_close(logits, 10 * np.exp(params["scale"]) * run_easyfsl(methods.SimpleShot()))
    elif name == "matching":  # easyfsl scales by the query's norm, and sums where fsljax averages
        reference = methods.MatchingNetworks(feature_dimension=16)
        for weights in reference.parameters():  # so that its recurrent context adds nothing
            nn.init.zeros_(weights)
        scaled_queries = 10 * np.exp(params["scale"]) * queries / np.linalg.norm(queries, axis=1, keepdims=True)
        assert_close(
            softmax(logits, axis=1),
            softmax(run_easyfsl(reference, scaled_queries) - np.log(LABELS.sum(axis=0)), axis=1),
        )
    elif name == "feat":
        attention = easyfsl.modules.MultiHeadAttention(1, 16, 16, 16)
        for layer_name, layer in {"query": "w_qs", "key": "w_ks", "value": "w_vs", "out": "fc"}.items():
            load_weights(getattr(attention, layer), weight=params[layer_name]["kernel"].T, bias=params["out"]["bias"])
        load_weights(attention.layer_norm, weight=params["norm"]["scale"], bias=params["norm"]["bias"])
        assert_close(logits, -(run_easyfsl(methods.FEAT(attention_module=attention)) ** 2) / 1.6)
    else:  # easyfsl's default module pools differently, so it gets one with fsljax's architecture
        layers = []
        for key, inputs in (("conv1", 8), ("conv2", 64)):
            statistics = build_head(name)[1]["batch_stats"]["head"][key]
            kernel = params[key]["kernel"].transpose(3, 2, 0, 1)
            norm = {
                "running_mean": statistics["mean"],
                "running_var": statistics["variance"],
                "bias": params[key]["bias"],
            }
            layers += [
                load_weights(nn.Conv2d(inputs, 64, 3, padding=1, bias=False), weight=kernel),
                load_weights(nn.BatchNorm2d(64), weight=params[key]["scale"], **norm),
                nn.ReLU(),
                nn.AdaptiveMaxPool2d(1),
            ]
        hidden, out = (
            load_weights(
                nn.Linear(*params[key]["kernel"].shape), weight=params[key]["kernel"].T, bias=params[key]["bias"]
            )
            for key in ("hidden", "out")
        )
        module = nn.Sequential(*layers, nn.Flatten(), hidden, nn.ReLU(), out)
        assert_close(logits, run_easyfsl(methods.RelationNetworks(feature_dimension=4, relation_module=module)))


def test_anil():
    logits, params, support, queries = run_head("anil")
    weights = np.r_[np.tile(params["head"], 3), np.zeros((1, 3))]
    x = np.c_[support, np.ones(6)]
    for _ in range(5):
        weights -= 0.05 * x.T @ ((softmax(x @ weights, axis=1) - LABELS) / 3 / LABELS.sum(axis=0)[CLASSES, None])
    assert_close(logits, np.c_[queries, np.ones(4)] @ weights)


def test_anil_step_size_per_class_is_independent_of_way():
    """With equal initial weights, one step separates two classes by the difference of their support features."""
    network, variables, _, support, queries = build_head("anil", inner_steps=1, trained_way=10)
    classifier = network.classifiers(variables)["anil"]
    for way in (2, 5):
        logits = classifier(support[:way], np.eye(way, dtype=np.float32), queries)
        np.testing.assert_allclose(logits[:, 0] - logits[:, 1], 0.005 * queries @ (support[0] - support[1]), atol=1e-5)


def test_trained_way_is_limited_by_the_class_count():
    config = fsljax.load_config("anil_cifarfs")
    method = METHODS["episodic"](TrainingContext(config, make_pattern_split(class_count=6), get_preprocessing(config)))
    assert method.network.head.trained_way == 6 < config.episodic.way


def test_maml_matches_pytorch():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    logits, params, support, queries = run_head("maml")
    layer = build_head("maml")[1]["params"]["encoder"]["conv1"]
    initial_weights = (
        layer["kernel"].transpose(3, 2, 0, 1),
        layer["scale"],
        layer["bias"],
        np.tile(params["head"], 3),
        np.zeros(3),
    )
    weights = [torch.tensor(np.float64(array), requires_grad=True) for array in initial_weights]
    kernel, scale, bias, head, offsets = weights

    def compute_torch_logits(x):
        maps, support_maps = (
            functional.conv2d(torch.tensor(y).permute(0, 3, 1, 2), kernel, padding=1) for y in (x, support)
        )
        variance, mean = torch.var_mean(support_maps, (0, 2, 3), correction=0, keepdim=True)
        maps = (maps - mean) / (variance + 1e-5).sqrt() * scale[:, None, None] + bias[:, None, None]
        return functional.max_pool2d(maps.relu(), 2).permute(0, 2, 3, 1).flatten(1) @ head + offsets

    optimizer = torch.optim.SGD(weights, 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        functional.cross_entropy(
            compute_torch_logits(support), torch.tensor(CLASSES), torch.tensor(1 / np.float64(LABELS.sum(0)))
        ).backward()
        optimizer.step()
    assert_close(logits, compute_torch_logits(queries).detach())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "attributes"), [*((name, {}) for name in EPISODIC_HEADS), ("maml", {"first_order": True})], ids=str
)
def test_meta_gradient_matches_finite_differences_unless_first_order(name, attributes):
    network, variables, *_ = build_head(name, **attributes)
    flat_params, unravel = ravel_pytree(variables["params"])

    @jax.jit
    @jax.value_and_grad
    def compute_loss_and_gradient(params):
        def compute_episode_loss(bound):
            return bound.head.run_episodes(
                bound.encoder, jnp.asarray(IMAGES), jnp.eye(2).repeat(2, 0), jnp.arange(2).repeat(3), True
            ).loss

        return network.apply(
            {**variables, "params": unravel(params)}, method=compute_episode_loss, mutable=["batch_stats"]
        )[0]

    _, gradient = compute_loss_and_gradient(flat_params)
    gradient_norm = np.linalg.norm(gradient)
    upper_loss, lower_loss = (
        compute_loss_and_gradient(flat_params + step * gradient / gradient_norm)[0] for step in (5e-4, -5e-4)
    )
    assert ((upper_loss - lower_loss) / 1e-3 == pytest.approx(gradient_norm, rel=0.02)) == (not attributes)


@pytest.mark.slow
def test_feat_config_pretrains_on_small_data_then_predicts_and_exports(
    class_directories, predict_arguments, cli, tmp_path
):
    overrides = {key: value for key, value in TINY_OVERRIDES.items() if key != "batch"} | {
        "data": class_directories,
        "episodic.queries": 30,
    }
    config = fsljax.load_config("feat_cifarfs", overrides | {"checkpoints": 1})
    results = fsljax.train(config, tmp_path / "run")["results"]
    assert run_directory.read_config(tmp_path / "run_pretrained").epochs == 2
    assert min(row["accuracy"] for row in results if row["classifier"] == "feat") > 70
    output = cli("predict", *predict_arguments[3:], "--model=run", "--classifier=feat", "--save=saved", "--json").json
    assert output["leave_one_out"]["accuracy"] > 50
    assert cli("export", "--model=saved", "--out=program").status == 0
