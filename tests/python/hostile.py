"""Operands built to defeat the fold: on each side, values that FP4 holds, and scale bytes."""

import numpy as np

import oracle


def encoded(values, scales, form):
    """A side's data and scale bytes, with the values raised to the top of the format's range."""
    element = oracle.ELEMENTS[form]
    top = 2.0 ** np.floor(np.log2(oracle.largest(element) / 6))
    codes = oracle.encode(element, values * top)
    return codes if form.startswith("mxfp8") else oracle.pack(
        codes, oracle.bits(element)
    ), scales.astype(np.uint8)


def _ordinary(rows, k, rng):
    values = rng.choice([0.5, 1, 1.5, 2, 3, 4, 6], (rows, k)) * rng.choice([-1, 1], (rows, k))
    return values, rng.integers(126, 129, (rows, k // 32))


def _one_hot_on_quiet_blocks(m, n, k, rng):
    """Each row of b picks one element of a, from a block far below its row's scale."""
    a, a_scales = _ordinary(m, k, rng)
    a_scales[:, 1::2] -= 22
    b, b_scales = np.zeros((n, k)), np.full((n, k // 32), 127)
    b[np.arange(n), rng.integers(0, k // 64, n) * 64 + 32 + rng.integers(0, 32, n)] = 1
    return (a, a_scales), (b, b_scales)


def _ramps(low, high):
    def build(m, n, k, rng):
        ramp = np.linspace(low, high, k // 32).round().astype(int)
        a, b = np.abs(_ordinary(m, k, rng)[0]), np.abs(_ordinary(n, k, rng)[0])
        return (a, np.tile(ramp, (m, 1))), (b, np.tile(254 - ramp, (n, 1)))

    return build


def _alternating(m, n, k, rng):
    """Each side is loud where the other is quiet, so no scale is far from typical for long."""
    (a, a_scales), (b, b_scales) = _ordinary(m, k, rng), _ordinary(n, k, rng)
    a_scales[:, ::8] -= 21
    b_scales[:, ::8] += 21
    return (np.abs(a), a_scales), (np.abs(b), b_scales)


def _disjoint_but_for_quiet_blocks(m, n, k, rng):
    (a, a_scales), (b, b_scales) = _ordinary(m, k, rng), _ordinary(n, k, rng)
    a[:, 32::2], b[:, 33::2] = 0, 0
    a_scales[:, 0] -= 20
    return (a, a_scales), (b, b_scales)


def _one_bad_row(m, n, k, rng):
    (a, a_scales), (b, b_scales) = _ordinary(m, k, rng), _ordinary(n, k, rng)
    b_scales[:, 1] -= 21
    a[m // 2] = 0
    a[m // 2, 40] = 1
    return (a, a_scales), (b, b_scales)


def _scale_bytes(a_byte, b_byte):
    def build(m, n, k, rng):
        (a, a_scales), (b, b_scales) = _ordinary(m, k, rng), _ordinary(n, k, rng)
        return (a, np.full_like(a_scales, a_byte)), (b, np.full_like(b_scales, b_byte))

    return build


def _nan_scales(m, n, k, rng):
    (a, a_scales), (b, b_scales) = _ordinary(m, k, rng), _ordinary(n, k, rng)
    a_scales[1, -1], b_scales[-1, 0] = 255, 255
    a[1, -32:] = 0
    return (a, a_scales), (b, b_scales)


def _huge_scales_on_zero_products(m, n, k, rng):
    (a, a_scales), (b, b_scales) = _ordinary(m, k, rng), _ordinary(n, k, rng)
    a[:, :32:2], b[:, 1:32:2] = 0, 0
    a_scales[:, 0], b_scales[:, 0] = 254, 254
    return (a, a_scales), (b, b_scales)


def _swapped(build):
    return lambda m, n, k, rng: build(n, m, k, rng)[::-1]


# A fold with no proof gets these wrong.
DEFEATING = {
    "one-hot weights": _one_hot_on_quiet_blocks,
    "one-hot tokens": _swapped(_one_hot_on_quiet_blocks),
    "opposed ramps": _ramps(107, 147),
    "opposed ramps, 27 to 227": _ramps(27, 227),
    "opposed ramps, 0 to 254": _ramps(0, 254),
    "loud weights on quiet tokens": _alternating,
    "loud tokens on quiet weights": _swapped(_alternating),
    "disjoint but for a quiet block": _disjoint_but_for_quiet_blocks,
    "one bad token": _one_bad_row,
    "one bad weight": _swapped(_one_bad_row),
}

CASES = DEFEATING | {
    "scales 0 and 254": _scale_bytes(0, 254),
    "scales 254 and 0": _scale_bytes(254, 0),
    "scale 255": _nan_scales,
    "scales 254 on zero products": _huge_scales_on_zero_products,
}
