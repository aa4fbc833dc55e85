"""Every pointwise mode, and through the identity every type's conversions."""

import json
import math

import numpy as np
import pytest

import blockscale as bs
import graph_oracle
import oracle


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


erf = np.vectorize(math.erf)

MODES = [
    ("abs", {}, np.abs),
    ("add", {}, np.add),
    ("add_square", {}, lambda x, y: x + y * y),
    ("binary_select", {}, lambda x, y, z: np.where(z != 0, x, y)),
    ("ceil", {}, np.ceil),
    ("cmp_eq", {}, np.equal),
    ("cmp_ge", {}, np.greater_equal),
    ("cmp_gt", {}, np.greater),
    ("cmp_le", {}, np.less_equal),
    ("cmp_lt", {}, np.less),
    ("cmp_neq", {}, np.not_equal),
    ("div", {}, np.divide),
    ("elu_fwd", {"elu_alpha": 0.5}, lambda x: np.where(x > 0, x, 0.5 * np.expm1(x))),
    ("erf", {}, lambda x: erf(x)),
    ("exp", {}, np.exp),
    ("floor", {}, np.floor),
    ("gelu_approx_tanh_fwd", {}, graph_oracle.POINTWISE["gelu_approx_tanh_fwd"]),
    ("gelu_fwd", {}, lambda x: x / 2 * (1 + erf(x / math.sqrt(2)))),
    ("identity", {}, lambda x: x),
    ("log", {}, np.log),
    ("logical_and", {}, np.logical_and),
    ("logical_not", {}, np.logical_not),
    ("logical_or", {}, np.logical_or),
    ("max_op", {}, np.maximum),
    ("min_op", {}, np.minimum),
    ("mul", {}, np.multiply),
    ("neg", {}, np.negative),
    ("reciprocal", {}, np.reciprocal),
    ("relu_fwd", {}, lambda x: np.maximum(x, 0)),
    (
        "relu_fwd",
        {"relu_lower_clip": -1, "relu_upper_clip": 2, "relu_lower_clip_slope": 0.25},
        lambda x: np.where(x <= -1, -1 + (x + 1) / 4, np.minimum(x, 2)),
    ),
    ("rsqrt", {}, lambda x: 1 / np.sqrt(x)),
    ("sigmoid_fwd", {}, sigmoid),
    ("sin", {}, np.sin),
    ("softplus_fwd", {"softplus_beta": 2}, lambda x: np.logaddexp(0, 2 * x) / 2),
    ("sqrt", {}, np.sqrt),
    ("sub", {}, np.subtract),
    ("swish_fwd", {}, lambda x: x * sigmoid(x)),
    ("swish_fwd", {"swish_beta": 1.702}, lambda x: x * sigmoid(1.702 * x)),
    ("tan", {}, np.tan),
    ("tanh_fwd", {}, np.tanh),
]


@pytest.mark.parametrize(("mode", "options", "function"), MODES, ids=[row[0] for row in MODES])
def test_mode(target, mode, options, function, rng):
    arity = function.nin if isinstance(function, np.ufunc) else function.__code__.co_argcount
    shapes = [(3, 5, 77), (77,), (3, 1, 77)][:arity]
    inputs = [(rng.integers(-12, 13, shape) / 4).astype(np.float32) for shape in shapes]
    inputs[0].flat[:5] = [np.nan, 80, -80, 1e-3, np.inf]
    graph = bs.Graph()
    tensors = [graph.tensor(shape) for shape in shapes]
    result = graph.pointwise(mode, *tensors, **options).set_output(True)
    out = target.put(np.full(shapes[0], 777, np.float32))
    buffers = dict(zip(tensors, map(target.put, inputs), strict=True))
    graph.build(target.device, target.engine).execute({**buffers, result: out})
    with np.errstate(all="ignore"):
        expected = function(*(x.astype(np.float64) for x in inputs))
    np.testing.assert_allclose(oracle.to_numpy(out), expected.astype(float), rtol=2e-6, atol=1e-7)


def convert(target, source, destination, codes):
    graph = bs.Graph()
    result = graph.pointwise("identity", graph.tensor([len(codes)], source))
    result.set_output(True).set_data_type(destination)
    described = json.loads(graph.to_json())
    first, second = described["tensors"]
    outputs = graph_oracle.execute(target, described, {0: graph_oracle.write_codes(first, codes)})
    return graph_oracle.read_codes(second, outputs[1])


NARROW_TYPES = [name for name in oracle.TYPES if name != "float"]


@pytest.mark.parametrize("name", NARROW_TYPES)
def test_every_code_decodes(target, name):
    codes = np.arange(2 ** oracle.bits(name))
    values = convert(target, name, "float", codes).view(np.float32)
    expected = oracle.decode(name, codes)
    assert np.array_equal(values, expected, equal_nan=True)
    numbers = ~np.isnan(expected)
    assert np.array_equal(np.signbit(values[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("name", [name for name in NARROW_TYPES if name != "fp8_e8m0"])
def test_every_tie_and_its_neighbours_encode(target, name):
    grid = oracle.decode(name, np.arange(2 ** oracle.bits(name)))
    grid = np.unique(grid[np.isfinite(grid)])
    past_the_top = grid[-1] + (grid[-1] - grid[-2]) / 2
    points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2, [past_the_top, -0.0, 3e38]])
    points = points.astype(np.float32)
    values = np.concatenate(
        [points, np.nextafter(points, 0), np.nextafter(points, np.inf), [np.inf, -np.inf]],
        dtype=np.float32,
    )
    codes = convert(target, "float", name, values.view(np.uint32))
    assert np.array_equal(codes, oracle.encode(name, values))


def test_a_virtual_float_is_not_rounded_and_a_virtual_fp8_is(target):
    x = np.array([1.01, 70000], np.float32)
    for middle, expected in (("half", x), ("bfloat16", x), ("fp8_e4m3", [1, 448])):
        graph = bs.Graph(intermediate_data_type=middle)
        graph.pointwise("neg", graph.pointwise("neg", graph.tensor([2]))).set_output(True)
        outputs = graph_oracle.execute(target, json.loads(graph.to_json()), {0: x.view(np.uint8)})
        assert np.array_equal(outputs[2].view(np.float32), expected)
