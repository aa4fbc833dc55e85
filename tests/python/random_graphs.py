"""Random valid graphs as JSON, with their inputs. Each property is usual more often than not, so
that the tuned routes take a good share of them."""

import json
import math

import numpy as np

import blockscale as bs
import graph_oracle
import oracle

WIDE = ["bfloat16", "half", "float"]
RARE = ["fp8_e4m3_fnuz", "fp8_e5m2_fnuz", "int4", "int8", "uint8", "fp8_e4m3", "fp4_e2m1"]


class Dice:
    def __init__(self, rng):
        self.rng = rng
        self.oddness = self.pick([0, 0.05, 0.15, 0.5])

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, share):
        return self.rng.random() < share

    def is_odd(self):
        return self.chance(self.oddness)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def extent(self, most, multiple=1):
        count = round(math.exp(self.rng.uniform(0, math.log(max(most / multiple, 1)))))
        return count * multiple

    def strides(self, dims, innermost, is_input):
        """Dense with that axis innermost, unless it permutes, pads, reverses or repeats."""
        order = [innermost, *(axis for axis in reversed(range(len(dims))) if axis != innermost)]
        if self.is_odd():
            order = list(self.rng.permutation(order))
        strides, step = [0] * len(dims), self.pick([2, 3]) if self.is_odd() and self.is_odd() else 1
        for axis in order:
            if not (is_input and self.is_odd() and self.chance(0.2)):
                strides[axis] = -step if self.is_odd() and self.chance(0.3) else step
                step = step * dims[axis] + (self.pick([1, 5, 16, 32]) if self.is_odd() else 0)
        return strides


class Builder:
    def __init__(self, rng):
        self.dice, self.graph, self._codes = Dice(rng), bs.Graph(), {}

    def _placed(self, tensor, dims, name, innermost, is_input):
        dice, size = self.dice, max(oracle.bits(name) // 8, 1)
        tensor.set_data_type(name).set_stride(dice.strides(dims, innermost % len(dims), is_input))
        return tensor.set_alignment(size * dice.pick([1, 2]) if dice.is_odd() else 16)

    def input(self, dims, name, codes, innermost=-1):
        tensor = self.graph.tensor(dims, uid=len(self._codes) + 100, name=name)
        self._codes[tensor.uid] = codes
        return self._placed(tensor, dims, name, innermost, True)

    def values(self, dims, name, innermost=-1):
        spread = 4 if "int" in name and name != "mxint8" else 1
        return self.input(
            dims, name, oracle.encode(name, spread * self.dice.rng.standard_normal(dims)), innermost
        )

    def output(self, tensor, dims, name, innermost=-1):
        return self._placed(tensor.set_output(True), dims, name, innermost, False)

    def operand(self, dims, axis, exponents):
        """`exponents` has a power of two for each index along `axis`, which the scales follow."""
        dice = self.dice
        if dice.chance(0.25) and not exponents.any():
            return self.values(dims, dice.pick(RARE if dice.is_odd() else WIDE), axis)
        form = dice.pick(
            [*oracle.MX_FORMATS, "mxfp4", "mxfp8_e4m3", *["nvfp4"] * (not exponents.any())]
        )
        element = (
            dice.pick([*RARE, *WIDE])
            if dice.is_odd() and dice.chance(0.3)
            else oracle.ELEMENTS[form]
        )
        block = [1] * len(dims)
        block[axis] = 16 if form == "nvfp4" else 32
        if dice.is_odd() and not exponents.any():
            block[-2:] = dice.pick(
                [(32, 32), (128, 128), (dice.between(1, 40), dice.between(1, 40))]
            )
        counts = [-(-extent // size) for extent, size in zip(dims, block, strict=True)]
        scales = self.scales(
            form,
            counts,
            np.moveaxis(exponents[:: block[axis]].reshape([-1] + [1] * (len(dims) - 1)), 0, axis),
            axis,
        )
        factor = None
        if form == "nvfp4" and dice.chance(0.8):
            rows = [
                1 if at == axis % len(dims) or dice.chance(0.5) else n for at, n in enumerate(dims)
            ]
            factor = self.input(
                rows, "float", oracle.encode("float", dice.rng.uniform(0.01, 3, rows))
            )
        return self.graph.block_scale_dequantize(
            self.values(dims, element, axis), scales, block, global_scale=factor
        )

    def scales(self, form, dims, exponents, axis):
        dice = self.dice
        if form == "nvfp4" or (dice.is_odd() and dice.chance(0.5) and not exponents.any()):
            name = "fp8_e4m3" if form == "nvfp4" else dice.pick(WIDE)
            return self.input(dims, name, oracle.encode(name, dice.rng.uniform(0, 2, dims)), axis)
        spread = dice.pick([2, 2, 2, 8, 20])
        codes = np.clip(127 + exponents + dice.rng.integers(-spread, spread + 1, dims), 0, 254)
        if dice.chance(0.05):
            codes.flat[dice.rng.integers(codes.size)] = 255
        return self.input(dims, "fp8_e8m0", codes, axis)

    def epilogue(self, sums, dims):
        dice, graph = self.dice, self.graph

        def term():
            if dice.chance(0.2):
                return graph.scalar(float(np.float32(dice.rng.uniform(-2, 2))))
            shape = dice.pick(
                [dims[-1:], dims[-1:], dims, [n if dice.chance(0.5) else 1 for n in dims]]
            )
            return self.values(shape, dice.pick(WIDE))

        for mode in (
            "mul",
            "add",
            "relu_fwd",
            dice.pick(["swish_fwd", "gelu_approx_tanh_fwd"]),
            "gate",
            "add",
        ):
            if not dice.chance(0.3) or (mode == "gate" and dims[-1] % 2):
                continue
            if mode == "gate":
                half = dims[-1] // 2
                sides = (
                    ((0, half, 1), (half, None, 1))
                    if dice.chance(0.5)
                    else ((0, None, 2), (1, None, 2))
                )
                gate, up = (graph.slice(sums, *side) for side in sides)
                sums, dims = (
                    graph.pointwise("mul", graph.pointwise("swish_fwd", gate), up),
                    [*dims[:-1], half],
                )
            else:
                sums = graph.pointwise(mode, sums, *([term()] if mode in ("mul", "add") else []))
        return sums, dims

    def finish(self):
        graph = json.loads(self.graph.to_json())
        self.dice.rng.shuffle(graph["nodes"])
        tensors = {each["uid"]: each for each in graph["tensors"]}
        return graph, {
            uid: graph_oracle.write_codes(tensors[uid], codes) for uid, codes in self._codes.items()
        }


def matmul(rng, most_products):
    builder = Builder(rng)
    dice = builder.dice
    batches = [
        dice.pick([1, 2, 3, 4]) for _ in range(dice.pick([0, 0, 0, 0, 1, 1, 2, dice.between(0, 6)]))
    ]
    while True:
        m, n = (dice.extent(600, dice.pick([1, 1, 8, 32])) for _ in "mn")
        k = dice.extent(5000, 1 if dice.is_odd() else dice.pick([32, 128]))
        if math.prod(batches) * (m + 8) * (n + 8) * k <= most_products:
            break
        batches = [max(1, each - dice.chance(0.2)) for each in batches]
    # The operands' scales may be far apart, in opposite directions.
    exponents = np.zeros(k, int)
    if dice.chance(0.15):
        exponents = np.repeat(rng.integers(-127, 128, -(-k // 32)), 32)[:k]
        if dice.chance(0.3):
            exponents[:] = dice.pick([-127, -60, 100])
    shares = [[dice.pick([1, each, each, 2 if each == 4 else 1]) for each in batches] for _ in "ab"]
    a = builder.operand([*shares[0], m, k], -1, exponents)
    b = builder.operand([*shares[1], k, n], -2, -exponents)
    result, dims = builder.graph.matmul(a, b, exact=dice.chance(0.1)), [*map(max, *shares), m, n]
    if dice.chance(0.4):
        result, dims = builder.epilogue(result, dims)
    rare = ["fp8_e4m3", "fp8_e5m2", "fp6_e2m3", "fp4_e2m1"]
    builder.output(
        result, dims, dice.pick(rare if dice.is_odd() and dice.chance(0.5) else ["bfloat16", *WIDE])
    )
    return builder.finish()


def random_dims(dice, axis_extent):
    dims = [dice.extent(12) for _ in range(dice.pick([0, 1, 1, 1, 2, 3]))]
    dims[:1] = [dice.extent(200, dice.pick([1, 32]))][: len(dims)]
    while math.prod(dims) * axis_extent > 60000:
        dims[int(np.argmax(dims))] //= 2
    axis = dice.pick([len(dims), dice.between(0, len(dims))])
    return [*dims[:axis], axis_extent, *dims[axis:]], axis


def dequantize(rng):
    builder = Builder(rng)
    dice = builder.dice
    dims = [dice.extent(4) for _ in range(dice.pick([0, 0, 1, 2]))]
    dims += [dice.extent(150, 1 if dice.is_odd() else 32) for _ in range(2)]
    axis = dice.pick([-1, -2])
    values = builder.operand(dims, axis, np.zeros(dims[axis], int))
    if not values.is_virtual:
        values = builder.graph.pointwise("identity", values)
    builder.output(values, dims, dice.pick(WIDE))
    return builder.finish()


def quantize(rng):
    """Also its format."""
    builder = Builder(rng)
    dice, form = builder.dice, builder.dice.pick(oracle.FORMATS)
    block = dice.between(1, 70) if dice.is_odd() else (16 if form == "nvfp4" else 32)
    dims, axis = random_dims(dice, dice.extent(700, block))
    name = dice.pick(WIDE)
    values = oracle.family(dice.pick(oracle.FAMILIES[:2]), dims, rng) * np.exp2(
        dice.pick([0, 0, dice.between(-140, 110)]) * (name != "half")
    )
    values.flat[rng.integers(values.size, size=dice.pick([0, 0, 3]))] = dice.pick(
        [np.nan, np.inf, 0]
    )
    x = builder.input(dims, name, oracle.encode(name, values), dice.pick([axis, -1]))
    factor = (
        builder.input([1] * len(dims), "float", oracle.encode("float", rng.uniform(1e-3, 1)))
        if form == "nvfp4"
        else None
    )
    rule = "rceil" if form == "nvfp4" else dice.pick(oracle.RULES)
    codes, scales = builder.graph.block_scale_quantize(
        x, block, axis=axis, rule=rule, global_scale=factor
    )
    builder.output(codes, dims, oracle.ELEMENTS[form], axis)
    counts = [extent // block if at == axis else extent for at, extent in enumerate(dims)]
    builder.output(scales, counts, "fp8_e4m3" if form == "nvfp4" else "fp8_e8m0", axis)
    return *builder.finish(), form
