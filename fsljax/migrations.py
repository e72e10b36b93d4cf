"""Upgrades everything that earlier formats stored. No other module depends on a format version.

Each function takes stored values, and returns them as the current format would hold them. Nothing here imports JAX.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fsljax import console

Record = dict[str, Any]  # JSON values
Variables = dict[str, Any]

# By the kind of the stored module: the old name of an attribute, and its current name.
RENAMED_KEYS = {
    "proxy": {"classes": "class_count", "view_labels": "view_count"},
    "renet": {"classes": "class_count"},
    "projector": {"projection": "embedding_size"},
}
# Formats 1 and 2 store the backbone's name; later formats store its description.
_BACKBONES: dict[str, Record] = {
    "resnet12": {"kind": "resnet12"},
    "resnet12_slim": {"kind": "resnet12"},
    "resnet12_unpooled": {"kind": "resnet12", "last_pool": False},
    "resnet18": {"kind": "resnet"},
    "resnet18_imagenet": {"kind": "resnet", "imagenet_stem": True},
}
# The heads' scalar parameters, which format 3 stores with shape (1,).
_SCALAR_PARAMS = ("scale", "penalty", "gain")


def upgrade_store(record: Record) -> Record:
    """Upgrade store.json. Format 1 neither hashes its images nor counts their copies."""
    return {"copies": None, **record, "has_hashes": record["format"] >= 2}


def upgrade_run(record: Record) -> Record:
    """Upgrade a run's config.json. None marks a value that must be derived from the run's source models."""
    if record["format"] < 4:
        # Before format 3, `config.init` supplied weights only.
        record = {**record, "init_defaults": {} if record["format"] < 3 else None, "sources": None}
    return {"plugins": [], **record}


def upgrade_results(results: Record) -> Record:
    """Upgrade a run's results.json. Format 1 checked for leaks only by class name."""
    if results["format"] >= 2:
        return results
    leaks = {"pictures_compared": False, "tuned_on": False, "seen_pictures_left_out": 0}
    return {**results, "data": {**results["data"], "copies": None}, "leaks": leaks}


def upgrade_classifier(record: Record) -> Record:
    """Return the `fitted` section of a classifier record. A `typical` of None must be computed from the support set."""
    fitted = {"ensemble": None, **record["fitted"]}  # only an ensemble stores this key
    if record["format"] < 3:
        del fitted["threshold"]
        fitted |= {"features": None, "contents": [], "finetuned": False, "level": 0.1, "typical": None}
        fitted["cv_score"] = fitted.pop("trust")
    if record["format"] < 4:
        fitted["debiased"] = False  # it keeps the labels that it gave when it was saved
    return fitted


def upgrade_estimate(estimate: Record) -> Record:
    """Add the keys that a classifier's accuracy estimate lacks before format 4. None marks an unknown interval.

    This does not check the format: an old classifier that is loaded and saved again keeps its old estimate.
    """
    return {"interval": None, "unevaluated_classes": [], **estimate}


def upgrade_copy_ledger(ledger: list[list[Any]], directory: str, separator: str) -> list[Record]:
    """Convert the ledger of a `--copy-to` directory, which version 0.1 kept in the cache, to manifest records.

    Args:
        ledger: Lines of `[content hash, index, absolute path]`. A path of None records a correction by the user.
        directory: The real path of the `--copy-to` directory.
        separator: The platform's path separator.

    Returns:
        One record per copy. The predictions that precede the last correction count as accepted.
    """
    prefix = directory.rstrip(separator) + separator
    records: dict[tuple[str, int], Record] = {}
    accepted_count = 0
    for content, index, path in ledger:
        if path is None and (content, index) in records:
            accepted_count = len(records)
        copy = path.removeprefix(prefix).replace(separator, "/") if path else None
        state = "predicted" if copy else "manual"
        records[content, index] = {"copy": copy, "sources": [], "state": state, "content": content, "index": index}
    for record in list(records.values())[:accepted_count]:
        if record["state"] == "predicted":
            record["state"] = "accepted"
    return list(records.values())


def is_legacy_sheet_title(title: str, file_name_hash: str) -> bool:
    """Whether `title` is that of a version 0.1 PDF contact sheet: Pillow's default, the temporary file's stem."""
    return title.endswith(f"-{file_name_hash}")


def upgrade_description(record: Record) -> Record:
    """Return the network description in a model, classifier or run record."""
    network = record["model"]["network"]
    if record["format"] < 3:
        network = _add_encoder_description(network)
    if record["format"] < 5:
        network = _add_head_description(network)
    return network


def upgrade_network(
    record: Record, variables: Variables, run_records: Iterable[Record], restore_backbone: Callable[[Record], Any]
) -> tuple[Record, Variables]:
    """Return the network description and the variables of a model, classifier or run record.

    Args:
        record: The stored record.
        variables: The stored variables.
        run_records: The runs that may have written a model file. Their config has a value that format 3 omits.
        restore_backbone: Builds a backbone from its description.
    """
    network = upgrade_description(record)
    if record["format"] < 3 and record["model"]["network"]["kind"] == "dinov2":
        variables = {"params": {"encoder": variables["params"]}}
    variables = upgrade_variables(variables)
    if record["format"] == 3 and record["model"]["network"]["kind"] == "episodic":
        variables = _restore_scalar_shapes(variables)
        # Only MAML reads `frozen` at inference. A classifier was fitted with frozen=0, and must keep its labels.
        if network["head"]["kind"] == "maml" and record["kind"] != "classifier":
            frozen_count = _recover_frozen_count(record, variables, run_records, restore_backbone(network["encoder"]))
            network = {**network, "encoder": {**network["encoder"], "frozen": frozen_count}}
    return network, variables


def upgrade_variables(variables: Variables) -> Variables:
    """Apply `upgrade_collection` to a network's collections, and to the copies that MoCo and distillation keep."""
    upgraded = {}
    for name, tree in variables.items():
        if name in ("params", "batch_stats"):
            upgraded[name] = upgrade_collection(tree)
        else:
            upgraded[name] = upgrade_variables(tree) if name in ("moco", "teacher") else tree
    return upgraded


def upgrade_collection(tree: Variables) -> Variables:
    """Move the head's variables under `head`. Before format 5, they are beside `encoder`, or under `learner`.

    The layout is recognised from its keys, because a resumed run holds checkpoints of two formats.
    """
    if tree.keys() <= {"encoder", "head"}:
        return tree
    head = {name: subtree for name, subtree in tree.items() if name != "encoder"}
    encoder = {name: subtree for name, subtree in tree.items() if name == "encoder"}
    return {**encoder, "head": head.get("learner", head)}


def _add_encoder_description(network: Record) -> Record:
    if network["kind"] == "dinov2":
        return {"kind": "backbone", "encoder": {**network, "kind": "vit", "layer_scale": True}}
    network = dict(network)
    encoder = {**_BACKBONES[network.pop("backbone")], "widths": network.pop("widths")}
    return {**network, "encoder": encoder}


def _add_head_description(network: Record) -> Record:
    """Before format 5, each kind of head was a network class of its own, with the head's attributes."""
    kind = network["kind"]
    renamed_keys = RENAMED_KEYS.get(kind, {})
    values = {renamed_keys.get(key, key): value for key, value in network.items() if key not in ("kind", "encoder")}
    if kind in ("backbone", "episodic"):
        head = values.pop("learner", None)
        return {"encoder": network["encoder"], "head": head, **values}
    if kind == "proxy":
        kind = values.pop("head")
        if kind == "linear":
            del values["scale"]
    return {"encoder": network["encoder"], "head": {"kind": kind, **values}}


def _restore_scalar_shapes(variables: Variables) -> Variables:
    head_params = variables["params"].get("head", {})
    scalars = {name: np.reshape(head_params[name], ()) for name in _SCALAR_PARAMS if name in head_params}
    if not scalars:
        return variables
    return {**variables, "params": {**variables["params"], "head": head_params | scalars}}


def _recover_frozen_count(record: Record, variables: Variables, run_records: Iterable[Record], backbone: Any) -> int:
    """Recover `model.frozen_blocks` from the run's config, or else from the `init` default or the weights."""
    origin, network = record["model"]["origin"], record["model"]["network"]
    for run_record in [record] if record["kind"] == "run" else run_records:
        run_model = run_record["model"]
        if run_model["network"] == network and run_model["origin"]["fingerprint"] == origin["fingerprint"]:
            return run_record["config"]["model"]["frozen_blocks"]
    # Imported checkpoints are ResNet-12s, and a run as `init` leaves its data fingerprint.
    if origin["outside_data"] and not origin["borrowed_fingerprints"] and network["encoder"]["kind"] != "resnet12":
        console.log_info(
            f"This format 3 MAML model does not store model.frozen_blocks. Assuming {backbone.default_frozen_count}, "
            "the default for a pretrained backbone. For the exact value, put its run's config.json in the same "
            "directory."
        )
        return backbone.default_frozen_count
    return len(list(itertools.takewhile(lambda layers: _is_untrained(variables, layers), backbone.block_layers)))


def _is_untrained(variables: Variables, layer_names: tuple[str, ...]) -> bool:
    """Whether every bias and running mean of these layers of the backbone is still at its initial value, 0."""
    for collection in variables.values():
        layers = {name: tree for name, tree in collection.get("encoder", {}).items() if name in layer_names}
        if any(np.any(value) for name, value in _iterate_leaves(layers) if name in ("bias", "mean")):
            return False
    return True


def _iterate_leaves(tree: Variables) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        yield from _iterate_leaves(value) if isinstance(value, dict) else [(name, value)]
