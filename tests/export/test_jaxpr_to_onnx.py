"""Each conversion rule in ONNX Runtime, against JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

from fsljax.export.jaxpr_to_onnx import graph
from fsljax.export.jaxpr_to_onnx.interpreter import convert_function
from fsljax.export.jaxpr_to_onnx.rules import RULES

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 5, 7, 4)).astype(np.float32)
KERNEL = RNG.normal(size=(3, 2, 2, 6)).astype(np.float32)
MATRIX = RNG.normal(size=(4, 4)).astype(np.float32)
WINDOW = ((1, 3, 2, 1), (1, 2, 1, 1), ((0, 0), (1, 2), (0, 1), (0, 0)))


def apply_elementwise(x):
    positive = jnp.abs(x) + 1
    unary = [lax.ceil, lax.cos, lax.erf, lax.erfc, lax.exp, lax.floor, lax.logistic, lax.neg, lax.sign, lax.sin]
    y = x[::-1]
    return [
        *(function(x) for function in (*unary, lax.square, lax.tanh)),
        *(function(positive) for function in (lax.log, lax.log1p, lax.rsqrt, lax.sqrt)),
        *(function(positive, y) for function in (lax.div, lax.max, lax.min, lax.mul, lax.pow, lax.sub)),
        *(function(lax.floor(x), 0.0) for function in (lax.eq, lax.ge, lax.gt, lax.le, lax.lt, lax.ne)),
        jnp.where((x > 0) & ~(y > 0) | (x < -1), x, y),
        jnp.round(lax.floor(4 * x) / 2),
        lax.clamp(-0.5, x, 0.25),
        x**3,
        jnp.isfinite(x / lax.floor(x)),
        (3 * x).astype(jnp.int32),
        jax.grad(lambda z: (z * jnp.sin(z)).sum())(x),
    ]


def apply_data_movement(x):
    return [
        x[1:, ::2, 1:6:3],
        x[:, ::-1, :, ::-1],
        x[:, np.array([4, 0, 0])],
        lax.dynamic_slice(x, (0, 9, 2, 1), (2, 2, 3, 2)),  # the start 9 is clamped
        lax.reshape(x, (4, 70), dimensions=(3, 1, 0, 2)),
        jnp.transpose(x, (2, 0, 3, 1)),
        jnp.broadcast_to(x[0, :, None, :1], (3, 5, 2, 6, 4)),
        jnp.stack(jnp.unstack(x, axis=1), axis=2),
        jnp.concatenate(jnp.split(x, [2], axis=2)[::-1], axis=2),
        jnp.tile(x, (1, 2, 1, 3)),
        lax.pad(x, 2.0, [(0, 1, 0), (2, -1, 0), (0, 0, 0), (1, 0, 0)]),
    ]


def apply_contractions(x):
    return [
        *(function(x, axis=(0, 2)) for function in (jnp.max, jnp.min, jnp.sum)),
        *(function(x, axis=1) for function in (jnp.argmax, jnp.argmin)),
        *lax.top_k(x, 2),
        jnp.einsum("ed,abcd->abec", MATRIX, x),
        lax.dot_general(x, jnp.sin(x), (((3, 0), (3, 0)), ((2,), (2,)))),
        jnp.dot(x[0, 0, 0], MATRIX[0]),
        lax.conv_general_dilated(x, KERNEL, (2, 1), ((0, 1), (2, 0)), None, (1, 2), ("NHWC", "HWIO", "NWHC"), 2),
        *(jax.image.resize(x, (2, 3, 4, 4), method) for method in ("bicubic", "nearest")),  # as an ensemble does
        lax.reduce_window(x, -np.inf, lax.max, *WINDOW),
        lax.reduce_window(x, 0.0, lax.add, *WINDOW),
    ]


def apply_control_flow(x):
    return [
        *lax.scan(lambda total, row: (total / 2 + row, total), x[0], x, reverse=True),
        lax.cond(jnp.linalg.det(MATRIX) > 0, jnp.sin, jnp.cos, x),
        lax.platform_dependent(x, cpu=lambda z: z + z, default=lambda z: 2 * z),
        jax.checkpoint(jax.nn.relu)(x),
        jax.nn.softmax(x),
    ]


def flatten_outputs(function):
    return lambda x: jnp.concatenate([y.ravel().astype(jnp.float32) for y in function(x)])


def convert(function):
    return convert_function(function, jax.ShapeDtypeStruct(X.shape, X.dtype))


@pytest.mark.slow
def test_every_rule_matches_jax(monkeypatch):
    import onnxruntime  # after fsljax.export, which disables its telemetry

    unused_rules = set(RULES)
    for name, rule in RULES.items():

        def record_call(*arguments, name=name, rule=rule):
            unused_rules.discard(name)
            return rule(*arguments)

        monkeypatch.setitem(RULES, name, record_call)
    for function in (apply_elementwise, apply_data_movement, apply_contractions, apply_control_flow):
        opsets = [onnx.helper.make_opsetid("", graph.OPSET_VERSION)]
        model = onnx.helper.make_model_gen_version(convert(flatten_outputs(function)), opset_imports=opsets)
        onnx.checker.check_model(model, full_check=True)
        (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"argument": X})
        expected = jax.jit(flatten_outputs(function))(X)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, err_msg=function.__name__)
    assert not unused_rules


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jnp.sort, "'sort', which has no conversion rule"),
        (lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), "'cond'"),
        (lambda x: lax.dynamic_index_in_dim(x, x.argmax(), allow_negative_indices=False), "data-dependent indices"),
        (lambda x: jnp.take(x, np.array([1000])), "out-of-bounds indices"),
        (lax.round, "ties rounded away from zero"),
        (lambda x: lax.pad(x, 0.0, [(0, 0, 1)] * 4), "interior padding"),
        (lambda x: lax.conv_transpose(x, KERNEL.reshape(3, 1, 4, 6), (2, 2), "SAME"), "input dilation"),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 1, 1, 2), (1, 1, 1, 1), "VALID"), "other axes"),
    ],
)
def test_unsupported_operation_is_named(function, message):
    with pytest.raises(graph.ConversionError, match=message):
        convert(function)


def test_constants_are_stored_once_and_dead_code_is_removed(monkeypatch):
    def apply_twice(x):
        return [x @ MATRIX @ MATRIX.copy(), x @ MATRIX.T][0]

    matrices = [tensor for tensor in convert(apply_twice).initializer if tensor.data_type == onnx.TensorProto.FLOAT]
    assert [onnx.numpy_helper.to_array(tensor).tolist() for tensor in matrices] == [MATRIX.tolist()]
    monkeypatch.setattr(graph, "_MAX_INITIALIZER_BYTES", MATRIX.nbytes - 1)
    with pytest.raises(graph.ConversionError, match="2 GiB"):
        convert(apply_twice)
