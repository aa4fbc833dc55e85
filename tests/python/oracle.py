"""The specification in NumPy and ml_dtypes. It shares no code with the library."""

import math

import ml_dtypes
import numpy as np

TYPES = {
    "float": np.float32,
    "half": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp8_e4m3_fnuz": ml_dtypes.float8_e4m3fnuz,
    "fp8_e5m2_fnuz": ml_dtypes.float8_e5m2fnuz,
    "fp8_e8m0": ml_dtypes.float8_e8m0fnu,
    "fp6_e2m3": ml_dtypes.float6_e2m3fn,
    "fp6_e3m2": ml_dtypes.float6_e3m2fn,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
    "int4": ml_dtypes.int4,
    "int8": np.int8,
    "uint8": np.uint8,
    "mxint8": np.int8,
}
ELEMENTS = {
    "mxfp8_e4m3": "fp8_e4m3",
    "mxfp8_e5m2": "fp8_e5m2",
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": "fp4_e2m1",
    "mxint8": "mxint8",
    "nvfp4": "fp4_e2m1",
}
FORMATS = list(ELEMENTS)
MX_FORMATS = FORMATS[:-1]
RULES = ["rceil", "floor", "even", "ceil"]
FAMILIES = ["normal", "student3", "outliers100", "outliers3000", "swiglu", "positive"]


def bits(name):
    return {"fp6": 6, "fp4": 4, "int4": 4}.get(
        name.split("_")[0], 8 * np.dtype(TYPES[name]).itemsize
    )


def code_type(name):
    return np.dtype(f"u{np.dtype(TYPES[name]).itemsize}")


def decode(name, codes):
    with np.errstate(invalid="ignore"):
        values = np.asarray(codes, code_type(name)).view(TYPES[name]).astype(np.float64)
    return values / 64 if name == "mxint8" else values


def encode(name, values):
    """Codes of float32 values: nearest even, saturating unless the type is a wide float."""
    values = np.asarray(values, np.float32)
    if name == "mxint8":
        values = np.rint(np.clip(values, -127 / 64, 127 / 64) * 64)
    elif "int" in name:
        info = ml_dtypes.iinfo(TYPES[name])
        values = np.rint(np.clip(values, info.min, info.max))
    elif bits(name) <= 8:
        values = np.clip(values, -largest(name), largest(name))
    with np.errstate(over="ignore"):
        return values.astype(TYPES[name]).view(code_type(name)) & (2 ** bits(name) - 1)


def largest(name):
    return 127 / 64 if name == "mxint8" else float(ml_dtypes.finfo(TYPES[name]).max)


def mantissa_bits(name):
    return 6 if name == "mxint8" else ml_dtypes.finfo(TYPES[name]).nmant


def pack(codes, width):
    """Along the last axis, lowest bit first."""
    stream = np.unpackbits(codes[..., None], axis=-1, count=width, bitorder="little")
    return np.packbits(stream.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


def unpack(data, width):
    stream = np.unpackbits(data, axis=-1, bitorder="little")
    count = stream.shape[-1] // width
    groups = stream[..., : count * width].reshape(*data.shape[:-1], count, width)
    return np.packbits(groups, axis=-1, bitorder="little")[..., 0]


def scale_bytes(amax, element, rule):
    """E8M0 scales of finite float64 block maxima."""
    fraction, exponent = np.frexp(amax)
    top = largest(element)
    emax = math.floor(math.log2(top))
    rounds_up = {
        "floor": np.zeros_like(amax, bool),
        "rceil": 2 * fraction > top / 2**emax,
        "even": 2 * fraction >= 2 - 2.0 ** -(mantissa_bits(element) + 1),
        "ceil": 2 * fraction > 1,
    }[rule]
    return np.where(amax == 0, 0, np.clip(exponent - 1 - emax + rounds_up, -127, 127) + 127)


def global_scale(x, axis=None):
    amax = np.where(np.isfinite(x), np.abs(x), 0).max(axis, keepdims=axis is not None)
    found = np.maximum(amax / np.float32(2688), np.float32(2.0**-126))
    return np.where(amax == 0, 1, found).astype(np.float32)


def quantize(x, form, rule="rceil", global_factor=None, block=None):
    """Codes, one a byte, and scale bytes, for blocks along the last axis of float32 x."""
    element = ELEMENTS[form]
    blocks = x.reshape(*x.shape[:-1], -1, block or (16 if form == "nvfp4" else 32))
    is_bad = ~np.isfinite(blocks).all(-1, keepdims=True)
    blocks = np.where(is_bad, np.float32(0), blocks)
    amax = np.abs(blocks).max(-1, keepdims=True)
    with np.errstate(over="ignore"):
        if form == "nvfp4":
            factor = np.asarray(global_factor, np.float32)[..., None]
            scales = encode("fp8_e4m3", np.maximum(amax / np.float32(6) / factor, 2.0**-9))
            scales = np.where(amax == 0, 0, scales)
            divisor = decode("fp8_e4m3", scales).astype(np.float32) * factor
            scaled = blocks / np.where(divisor == 0, np.float32(1), divisor)
        else:
            scales = scale_bytes(amax.astype(np.float64), element, rule)
            scaled = np.ldexp(blocks.astype(np.float64), 127 - scales)
    scales = np.where(is_bad, 0x7F if form == "nvfp4" else 255, scales)
    return encode(element, scaled).reshape(x.shape), scales[..., 0].astype(np.uint8)


def expand(scales, block, shape):
    for axis, size in enumerate(block):
        scales = np.take(scales, np.arange(shape[axis]) // size, axis)
    return scales


def to_numpy(array):
    if isinstance(array, np.ndarray):
        return array
    import torch

    array = array.detach().cpu()
    name = str(array.dtype).removeprefix("torch.")
    raw = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[array.itemsize]
    return array.view(raw).numpy().view(name)


def codes_of(q):
    packed = np.moveaxis(to_numpy(q.data), q.axis, -1)
    return np.moveaxis(unpack(packed, bits(ELEMENTS[q.format])), -1, q.axis)


def real(operand):
    """The float64 values of an array, or of a Tensor from its bytes."""
    if not hasattr(operand, "scales"):
        return to_numpy(operand).astype(np.float64)
    scales = to_numpy(operand.scales)
    if scales.dtype == np.uint8:
        scales = decode("fp8_e4m3" if operand.format == "nvfp4" else "fp8_e8m0", scales)
    factor = 1 if operand.global_scale is None else to_numpy(operand.global_scale)
    with np.errstate(invalid="ignore"):
        values = decode(ELEMENTS[operand.format], codes_of(operand))
        return values * expand(scales, operand.block, operand.shape) * factor


def family(name, shape, rng):
    """One of the six kinds of ordinary data."""
    x = rng.standard_t(3, shape) if name == "student3" else rng.standard_normal(shape)
    if name.startswith("outliers"):
        factor = int(name.removeprefix("outliers"))
        x[..., rng.choice(shape[-1], 8 if factor == 100 else 2, replace=False)] *= factor
    if name == "swiglu":
        x = 2 * x / (1 + np.exp(-2 * x)) * rng.standard_normal(shape)
    return (np.abs(x) if name == "positive" else x).astype(np.float32)


def last_place(values, dtype):
    info = ml_dtypes.finfo(dtype)
    exponent = np.frexp(np.maximum(np.abs(values), float(info.smallest_normal)))[1] - 1
    return np.ldexp(1.0, exponent - info.nmant)


def silu(x, beta=1):
    return x / (1 + np.exp(-beta * x))


ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "silu": silu,
    "swiglu": lambda x: silu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :],
    "swiglu_oss": lambda x: (
        silu(np.minimum(x[..., ::2], 7), 1.702) * (np.clip(x[..., 1::2], -7, 7) + 1)
    ),
}


def assert_element_bound(result, a, b, e=None):
    """Rule 1: each element of `result` against float64 operands a and b."""
    result = to_numpy(result)
    with np.errstate(invalid="ignore", over="ignore"):
        exact, magnitude = a @ b, np.abs(a) @ np.abs(b)
        assert result.shape == np.shape(exact)
        e = max(a.shape[-1], 64) * 2.0**-23 if e is None else e
        top = float(ml_dtypes.finfo(result.dtype).max)
        values = result.astype(np.float64)
        if result.dtype.itemsize == 1:
            exact = np.clip(exact, -top, top)
        bound = last_place(exact, result.dtype) + e * magnitude
        overflows = (values == np.copysign(np.inf, exact)) & (np.abs(exact) + bound > top)
        is_right = np.where(
            np.isnan(exact), np.isnan(values), (np.abs(values - exact) <= bound) | overflows
        )
    wrong = np.argwhere(~is_right)
    assert not wrong.size and is_right.all(), (
        f"{len(wrong)} of {is_right.size} wrong; at {wrong[:3].tolist()}:"
        f" {values[~is_right][:3]} for {np.asarray(exact)[~is_right][:3]}"
    )


def assert_rms_bound(result, exact):
    """Rule 2."""
    result = to_numpy(result)
    error = np.linalg.norm(result.astype(np.float64) - exact)
    if result.dtype == np.float32:
        assert error <= 2e-5 * np.linalg.norm(exact), error / np.linalg.norm(exact)
    else:
        rounding = np.linalg.norm(exact.astype(result.dtype).astype(np.float64) - exact)
        assert error <= 1.25 * rounding, error / rounding
