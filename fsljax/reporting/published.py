"""The papers' own 5-way accuracies, at 1 and 5 shots, with ResNet-12 unless the row says otherwise."""

from fsljax.datasets.benchmarks import is_cub

Pair = tuple[float, float]

_SHOTS = (1, 5)
_COLUMNS = ("mini_imagenet", "cifar_fs", "cub", "tiered_imagenet")
_PROXY = (64.96, 80.21), (72.93, 86.72), (75.34, 88.16)
_EQUATION_7 = (66.72, 82.30), (75.50, 87.92), (76.05, 88.38)
_ALL_LOSSES = (69.48, 84.72), (76.98, 89.42), (80.31, 90.06)
_ROWS: dict[str, tuple[Pair | None, ...]] = {
    "bfau": ((69.53, 84.81), (77.06, 89.86), (80.48, 92.08), (72.89, 86.68)),
    "bfau/resnet18": ((67.21, 82.86), (77.82, 89.04), (78.83, 89.72)),
    "III/ce": ((62.02, 79.64), (71.50, 86.00), (73.12, 87.49)),
    "III/proxy": _PROXY,
    "III/equation7": _EQUATION_7,
    "III/equation11": _ALL_LOSSES,
    "IV/ce": _PROXY,
    "IV/ce+fa": ((65.02, 80.68), (72.28, 86.22), (75.88, 87.93)),
    "IV/ce+kd": ((66.56, 82.46), (74.55, 88.33), (76.55, 90.66)),
    "IV/ce+ssl": ((62.93, 80.19), (70.46, 86.88), (73.22, 88.04)),
    "IV/ce+fa+kd": ((66.87, 83.12), (76.09, 88.55), (78.69, 90.96)),
    "IV/ce+fa+ssl": ((65.12, 80.89), (73.69, 87.81), (77.31, 89.26)),
    "IV/ce+kd+ssl": ((68.94, 84.01), (75.60, 88.53), (79.16, 91.28)),
    "IV/ce+fa+kd+ssl": _ALL_LOSSES,
    "V/label_smoothing": ((63.38, 75.90), (71.17, 83.30), (72.21, 84.47)),
    "V/tf_kd": ((64.21, 77.95), (72.43, 84.78), (73.46, 85.93)),
    "V/two_stage": ((66.03, 80.86), (74.37, 86.18), (77.12, 88.89)),
    "V/equation7": _EQUATION_7,
    "VI/crop": ((66.72, 82.98), (75.55, 88.79), (78.12, 90.85)),
    "VI/jigsaw": ((69.31, 84.83), (76.12, 89.69), (80.69, 91.73)),
    "VI/rotation": _ALL_LOSSES,
    "VII/scratch": ((69.79, 84.81), None, (80.48, 92.08), (72.89, 86.68)),
    "VII/pretrained": ((71.12, 85.03), None, (83.22, 92.46), (73.93, 87.03)),
    "renet": ((67.60, 82.58), (74.51, 86.60), (79.49, 91.11), (71.61, 85.28)),
    "csa": ((73.18, 84.20), (80.02, 87.63), (85.89, 92.03), (75.58, 85.74)),
    "caa": ((73.61, 84.43), (80.40, 87.76), (86.63, 92.88), (76.71, 86.38)),
    "2/r12_proto": ((66.36, 75.65),),
    "2/none": ((72.81, 83.84),),
    "2/unscaled": ((72.91, 84.06),),
    "2/csa": ((73.18, 84.20),),
    "2/caa": ((73.61, 84.43),),
}

# Conv-4 on CIFAR-FS, from Bertinetto and others (2019).
# Their MAML and Relation Network normalise queries by their own batch, which is transductive.
_CLASSIC = {"protonet": (55.5, 72.0), "relation": (55.0, 69.3), "maml": (58.9, 71.5), "r2d2": (60.0, 76.1)}


def get_published_accuracy(
    row: str, backbone: str, benchmark: str, classifier: str, way: int, shot: int
) -> float | None:
    """Return the published accuracy that was measured in the same way, if there is one."""
    if way != 5 or shot not in _SHOTS:
        return None
    if row in _CLASSIC:
        is_comparable = benchmark == "cifar_fs" and classifier == row and backbone.startswith("conv4")
        return _CLASSIC[row][_SHOTS.index(shot)] if is_comparable else None
    if classifier != _get_published_classifier(row):
        return None
    pairs = _ROWS.get(row if backbone == "resnet12" else f"{row}/{backbone}", ())
    pair = dict(zip(_COLUMNS, pairs, strict=False)).get("cub" if is_cub(benchmark) else benchmark)
    return pair[_SHOTS.index(shot)] if pair else None


def _get_published_classifier(row: str) -> str:
    if row in ("csa", "caa") or row.startswith("2/"):
        return "attention_transductive"
    return "attention" if row == "renet" else "prototype"
