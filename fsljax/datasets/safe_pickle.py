"""Loads pickles that contain only arrays and built-in containers, so that a data file cannot run code."""

import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from fsljax import files
from fsljax.errors import UserError


def _restore_array(buffer: bytes, dtype: np.dtype, shape: tuple, order: Any, axis_order: Any = None) -> np.ndarray:
    flat_array = np.frombuffer(buffer, dtype)
    if axis_order is None:
        return flat_array.reshape(shape, order=order)
    return flat_array.reshape(shape).transpose(axis_order)


def _restore_scalar(dtype: np.dtype, raw: str | bytes) -> Any:
    return np.frombuffer(raw.encode("latin1") if isinstance(raw, str) else raw, dtype)[0]


_BUILTIN_TYPES = (list, tuple, dict, set, frozenset, bytes, bytearray, range, complex)
# NumPy's own constructors can be made to read arbitrary memory, so restricted ones replace them.
_ALLOWED_GLOBALS: dict[tuple[str, str], Any] = {
    **{(module, cls.__name__): cls for module in ("builtins", "__builtin__") for cls in _BUILTIN_TYPES},
    ("__builtin__", "xrange"): range,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("collections", "defaultdict"): collections.defaultdict,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    ("numpy", "dtype"): np.dtype,
    ("numpy", "ndarray"): None,
    ("numpy._core.multiarray", "_reconstruct"): lambda *_: np.empty(0),
    ("numpy._core.multiarray", "scalar"): _restore_scalar,
    ("numpy._core.numeric", "_frombuffer"): _restore_array,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = module.replace("numpy.core", "numpy._core"), name
        if key not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed, only arrays and built-in containers")
        return _ALLOWED_GLOBALS[key]


def decode_text(value: Any) -> str:
    """Convert `value` to `str`. Python 2 pickles store strings as bytes."""
    return value.decode("latin1") if isinstance(value, bytes) else str(value)


def load_dict_or_list(path: Path) -> Any:
    """Load a pickle without running code from it.

    Args:
        path: The pickle file.

    Returns:
        The unpickled value. The keys of a top-level dictionary are converted to `str`.

    Raises:
        UserError: If the file is corrupt, or contains anything but arrays and built-in containers.
    """
    files.check_not_html(path, "a pickle")
    with path.open("rb") as file:
        try:
            value = _RestrictedUnpickler(file, encoding="latin1").load()
        except Exception as error:  # the pickle module may raise any exception type
            raise UserError(f"{path} is truncated, corrupt or unsafe to load: {error}. Download it again.") from error
    return {decode_text(key): item for key, item in value.items()} if isinstance(value, dict) else value
