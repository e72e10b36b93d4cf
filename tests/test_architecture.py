import ast
import subprocess
import sys
from pathlib import Path

import fsljax

PACKAGE_DIRECTORY = Path(fsljax.__file__).parent
# A layer may import only from those before it.
LAYERS = """
    errors fields files signals console migrations plugins registry shapes devices
    images datasets nn transforms backbones classifiers heads network losses methods config
    inference model serialization pretrained loading evaluation plots training
    prediction outputs review reporting cli main
""".split()  # noqa: SIM905


def iterate_imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "fsljax" and len(name) > 1)


def test_layers_import_only_lower_layers():
    for path in set(PACKAGE_DIRECTORY.rglob("*.py")) - {PACKAGE_DIRECTORY / "__init__.py"}:
        layer = path.relative_to(PACKAGE_DIRECTORY).parts[0].removesuffix(".py")
        assert set(iterate_imported_layers(path)) <= set(LAYERS[: LAYERS.index(layer) + 1]), path


def test_help_imports_no_numpy_and_data_preparation_no_jax():
    script = """import sys, fsljax.main
assert "numpy" not in sys.modules
import fsljax.cli.data, fsljax.datasets.prepare
assert "jax" not in sys.modules"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_prediction_imports_no_training_dependencies():
    script = """import sys, fsljax.cli.prediction
assert not {"optax", "orbax", "matplotlib", "sklearn"} & sys.modules.keys()"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_every_public_name_resolves():
    assert all(callable(getattr(fsljax, name)) for name in fsljax.__all__)
