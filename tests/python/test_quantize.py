import json

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import graph_oracle
import oracle


def hard_rows(rng):
    """Rows of 128: ordinary data, every scale, the edges of each rule, ties, and special values."""
    normal = rng.standard_normal((40, 128))
    rows = [oracle.family(name, (4, 128), rng) for name in oracle.FAMILIES]
    rows.append(np.ldexp(rng.uniform(-1.99, 1.99, (278, 128)), np.arange(-150, 128)[:, None]))
    rows.append(np.ldexp(normal, rng.integers(-20, 20, normal.shape)))
    for fraction in (1, 1.5, 1.75, 1.875, 1.9375, 127 / 64, 2 - 2**-7):
        for exponent in (-128, -127, -126, -119, 0, 127):
            edge = np.float32(np.ldexp(fraction, exponent))
            row = rng.uniform(-0.9, 0.9, 128) * edge
            row[::32] = [edge, -np.nextafter(edge, 0), np.nextafter(edge, np.inf), -edge]
            rows.append(row[None])
    for element in oracle.ELEMENTS.values():
        grid = oracle.decode(element, np.arange(2 ** (oracle.bits(element) - 1)))
        ties = np.resize(((grid[1:] + grid[:-1]) / 2)[np.isfinite(grid[1:])], (2, 128))
        ties[:, ::16] = oracle.largest(element)
        rows.append(ties * rng.choice([-1, 1], ties.shape))
    special = normal[:6].copy()
    special[0], special[1] = 0, -0.0
    special[2, 5], special[3, 40], special[4, 127] = np.nan, np.inf, -np.inf
    special[5, 64:66] = np.nan, np.inf
    return np.concatenate([*rows, special]).astype(np.float32)


def assert_quantized(q, x, rule="rceil"):
    x = np.moveaxis(x.astype(np.float32), q.axis, -1)
    factor = None if q.global_scale is None else oracle.to_numpy(q.global_scale)
    if factor is not None and factor.ndim:
        factor = np.moveaxis(factor, q.axis, -1)
    codes, scales = oracle.quantize(x, q.format, rule, factor)
    assert np.array_equal(np.moveaxis(oracle.to_numpy(q.scales), q.axis, -1), scales)
    assert np.array_equal(np.moveaxis(oracle.codes_of(q), q.axis, -1), codes)


@pytest.mark.parametrize("rule", oracle.RULES)
@pytest.mark.parametrize("form", oracle.MX_FORMATS)
def test_mx_bytes(target, form, rule, rng):
    x = hard_rows(rng)
    out = target.quantize(np.full_like(x, np.nan), form)
    out.data[...] = 0xAA
    assert target.quantize(x, form, rule=rule, out=out) is out
    assert_quantized(out, x, rule)


@pytest.mark.parametrize("global_scale", [None, "row", 1.0, 0.013, 1e-40, 3e38])
def test_nvfp4_bytes(target, global_scale, rng):
    for x in (hard_rows(rng), oracle.family("student3", (33, 1040), rng), np.zeros((2, 16), "f")):
        q = target.quantize(x, "nvfp4", global_scale=global_scale)
        found = {None: oracle.global_scale(x), "row": oracle.global_scale(x, -1)}
        expected = found.get(global_scale, global_scale)
        assert np.array_equal(oracle.to_numpy(q.global_scale), np.float32(expected))
        assert_quantized(q, x)


@pytest.mark.parametrize("form", oracle.FORMATS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_any_axis_of_a_strided_view(target, form, dtype, rng):
    whole = rng.standard_normal((65, 3, 194)).astype(dtype)
    view = (slice(1, None), slice(None), slice(1, 193, 2))
    for axis in (0, 2):
        mode = "row" if form == "nvfp4" else None
        q = bs.quantize(
            target.put(whole)[view], form, axis, global_scale=mode, engine=target.engine
        )
        assert (q.shape, q.axis, q.format) == ((64, 3, 96), axis, form)
        assert_quantized(q, whole[view])
        if mode:
            expected = oracle.global_scale(whole[view].astype(np.float32), axis)
            assert np.array_equal(oracle.to_numpy(q.global_scale), expected)


@pytest.mark.parametrize("form", ["mxfp6_e2m3", "nvfp4"])
@pytest.mark.parametrize(("shape", "axis"), [((301, 992), 1), ((992, 301), 0), ((200_000,), 0)])
def test_inputs_of_many_tasks(tuned, form, shape, axis, rng):
    x = oracle.family("student3", shape, rng)
    q = tuned.quantize(x, form, axis=axis)
    assert_quantized(q, x)
    if form == "nvfp4":
        assert float(q.global_scale) == oracle.global_scale(x)
    np.testing.assert_allclose(oracle.to_numpy(q.dequantize()), oracle.real(q), rtol=2e-7)


@pytest.mark.parametrize("form", oracle.FORMATS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_dequantize_every_code_under_every_scale(target, form, dtype):
    width = oracle.bits(oracle.ELEMENTS[form])
    codes = np.tile((np.arange(256) % 2**width).astype(np.uint8), (256, 1))
    scales = np.repeat(np.arange(256, dtype=np.uint8)[:, None], 16 if form == "nvfp4" else 8, 1)
    q = target.wrap(oracle.pack(codes, width), scales, form)
    with np.errstate(over="ignore"):
        expected = oracle.real(q).astype(np.float32).astype(dtype).astype(np.float32)
    for view, wanted in ((q, expected), (q.T, expected.T)):
        values = oracle.to_numpy(view.dequantize(dtype, engine=target.engine))
        assert values.dtype == dtype
        assert np.array_equal(values.astype(np.float32), wanted, equal_nan=True)


def test_outside_vectors(target, conformance):
    vectors = np.load(conformance / "quantize_vectors.npz")
    x, kinds = vectors["x"], vectors["row_kind"]
    known_faults = {"rceil": "tiny_fmtmax_above", "even": "near_flt_max"}
    for form in oracle.MX_FORMATS[:-1]:
        for rule in oracle.RULES:
            rows = kinds != known_faults.get(rule, "")
            codes, scales, values = (
                vectors[f"{form}.{rule}.{part}"][rows] for part in ("codes", "scales", "values")
            )
            q = target.quantize(x[rows], form, rule=rule)
            assert np.array_equal(oracle.to_numpy(q.scales), scales), (form, rule)
            numbers = np.repeat(scales != 255, 32, 1)
            assert np.array_equal(oracle.codes_of(q)[numbers], codes[numbers]), (form, rule)
            decoded = oracle.to_numpy(q.dequantize(engine=target.engine))
            assert np.array_equal(decoded, values, equal_nan=True), (form, rule)
    for name, factor in (("block", None), ("tensor", float(vectors["nvfp4.tensor.tensor_scale"]))):
        data = oracle.pack(vectors[f"nvfp4.{name}.codes"], 4)
        q = target.wrap(data, vectors[f"nvfp4.{name}.scales"], "nvfp4", global_scale=factor)
        decoded = oracle.to_numpy(q.dequantize(engine=target.engine))
        assert np.array_equal(decoded, vectors[f"nvfp4.{name}.values"], equal_nan=True)


def test_nvfp4_quotients_beside_ties(tuned, rng):
    """Each value lies within two units of its block's divisor times a tie between two codes."""
    factor = np.exp(rng.uniform(-50, 50, (4000, 1))).astype(np.float32)
    scales = oracle.decode("fp8_e4m3", rng.integers(1, 127, (4000, 4))).astype(np.float32)
    ties = rng.choice([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], (4000, 64)).astype(np.float32)
    ties[:, ::16] = 6
    x = ties * np.repeat(scales * factor, 16, 1) * rng.choice(np.float32([-1, 1]), ties.shape)
    x = (x.view(np.int32) + rng.integers(-2, 3, x.shape, np.int32)).view(np.float32)
    assert_quantized(tuned.quantize(x, "nvfp4", global_scale=tuned.put(factor)), x)


@pytest.mark.parametrize("form", oracle.FORMATS)
@pytest.mark.parametrize("dtype", ["float", "half", "bfloat16"])
@pytest.mark.parametrize("x_across", [False, True])
@pytest.mark.parametrize("y_across", [False, True])
def test_both_nodes_in_each_direction(tuned, form, dtype, x_across, y_across, rng):
    """Blocks run along the last axis, and an array may be contiguous along the one before it."""
    element, (scale_type, block) = oracle.ELEMENTS[form], ("fp8_e8m0", 32)
    if form == "nvfp4":
        scale_type, block = "fp8_e4m3", 16
    for rows, gap in ((208, 0), (36, 8), (20, 3), (19, 1)):
        dims = [2, rows, 1152]
        codes = oracle.encode(dtype, rng.choice(hard_rows(rng).reshape(-1, 32), 72 * rows))
        x = oracle.decode(dtype, codes).reshape(dims).astype(np.float32)

        def strides(across, gap, rows=rows):
            step = (rows + gap) * (1152 + gap)
            return [step, 1, rows + gap] if across else [step, 1152 + gap, 1]

        graph = bs.Graph()
        source = graph.tensor(dims, dtype, strides(x_across, gap), uid=0)
        y, scale = graph.block_scale_quantize(source, block)
        y.set_uid(1).set_output(True).set_data_type(element).set_stride(strides(y_across, 0))
        scale.set_uid(2).set_output(True).set_data_type(scale_type)
        back = graph.block_scale_dequantize(y, scale, [1, block]).set_uid(3).set_output(True)
        back.set_data_type(dtype).set_stride(strides(x_across, gap))
        whole = json.loads(graph.to_json())
        tensors = {tensor["uid"]: tensor for tensor in whole["tensors"]}
        stored = graph_oracle.write_codes(tensors[0], codes.reshape(dims))
        outputs = graph_oracle.execute(tuned, whole, {0: stored})

        got = [graph_oracle.read_codes(tensors[uid], outputs[uid]) for uid in (1, 2, 3)]
        for have, wanted in zip(
            got, oracle.quantize(x, form, "rceil", np.float32(1)), strict=False
        ):
            assert np.array_equal(have, wanted)
        real = oracle.decode(element, got[0]) * oracle.decode(scale_type, got[1]).repeat(block, -1)
        with np.errstate(over="ignore"):
            wanted = oracle.decode(dtype, oracle.encode(dtype, real))
        assert np.array_equal(oracle.decode(dtype, got[2]), wanted, equal_nan=True)
        if tuned.device == "cuda" and gap == 0:
            assert "general" not in graph_oracle.build(tuned, whole).steps[0]


@pytest.mark.parametrize("value", [np.float16(0), np.float16("inf"), 10**400, -(10**400), np.nan])
def test_a_global_scale_that_is_no_positive_float32(value):
    with pytest.raises(bs.Error, match="a finite, positive float32"):
        bs.quantize(np.ones((1, 16), np.float32), "nvfp4", global_scale=value)
