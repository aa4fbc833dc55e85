"""Runs a graph's JSON on random buffers, and checks every output against float64."""

import json
import math
import os

import numpy as np

import blockscale as bs
import oracle
from blockscale._arrays import kind_of

# AddressSanitizer also sees reads, but only past the end of an allocation.
GUARD = 0 if "asan" in os.environ.get("LD_PRELOAD", "") else 64
POISON = 0xFF


def origin(tensor):
    """The elements before index 0, which negative strides need. They keep it aligned."""
    axes = zip(tensor["dims"], tensor["strides"], strict=True)
    return -(sum(min(stride, 0) * (extent - 1) for extent, stride in axes) // 64) * 64


def offsets(tensor):
    axes = zip(np.indices(tensor["dims"], sparse=True), tensor["strides"], strict=True)
    return sum(grid * stride for grid, stride in axes) + origin(tensor)


def byte_size(tensor):
    return math.ceil((offsets(tensor).max() + 1) * oracle.bits(tensor["data_type"]) / 8)


def all_codes(tensor, buffer):
    name = tensor["data_type"]
    width = oracle.bits(name)
    return oracle.unpack(buffer, width) if width < 8 else buffer.view(oracle.code_type(name))


def read_codes(tensor, buffer):
    return all_codes(tensor, buffer)[offsets(tensor)]


def write_codes(tensor, codes):
    """A buffer whose gaps hold poison."""
    name = tensor["data_type"]
    width = oracle.bits(name)
    flat = np.full(offsets(tensor).max() + 1, 2**width - 1, oracle.code_type(name))
    flat[offsets(tensor)] = codes
    return oracle.pack(flat, width) if width < 8 else flat.view(np.uint8)


def random_buffer(tensor, is_scale, rng):
    name, dims = tensor["data_type"], tensor["dims"]
    if name == "fp8_e8m0":
        return write_codes(tensor, rng.integers(124, 129, dims))
    values = rng.uniform(0.2, 2, dims) if is_scale else rng.standard_normal(dims)
    return write_codes(tensor, oracle.encode(name, values * (4 if name.startswith("int") else 1)))


def build(target, graph):
    if hasattr(target, "build"):
        return target.build(graph)
    return bs.Graph.from_json(json.dumps(graph)).build(target.device, target.engine)


def run(plan, tensors, buffers):
    origins = {
        uid: origin(each) * oracle.bits(each["data_type"]) // 8 for uid, each in tensors.items()
    }
    if not any(origins.values()):
        plan.execute(buffers)
        return
    # Only C++ takes a pointer into the middle of a buffer.
    kind = kind_of("buffer", next(iter(buffers.values())))
    plan.run(kind, [kind.address(buffers[uid]) + origins[uid] for uid in sorted(buffers)])


def execute(target, graph, inputs, plan=None):
    """Returns each real output's buffer, having checked that nothing else was written."""
    tensors = {t["uid"]: t for t in graph["tensors"] if not t["virtual"] and "value" not in t}
    plan = plan or build(target, graph)
    assert plan.engine == target.engine
    before, spans = {}, {}
    for uid, tensor in tensors.items():
        # No better aligned than it says.
        start = GUARD + tensor.get("alignment", 16) % 16
        spans[uid] = slice(start, start + byte_size(tensor))
        before[uid] = np.full(spans[uid].stop + GUARD, POISON, np.uint8)
        if uid in inputs:
            before[uid][spans[uid]] = inputs[uid]
    guarded = {uid: target.put(buffer.copy()) for uid, buffer in before.items()}
    run(plan, tensors, {uid: buffer[spans[uid]] for uid, buffer in guarded.items()})
    outputs = {}
    for uid, tensor in tensors.items():
        after = oracle.to_numpy(guarded[uid])
        if uid not in inputs:
            outputs[uid] = after[spans[uid]].copy()
            gaps = np.delete(all_codes(tensor, outputs[uid]), offsets(tensor).ravel())
            assert (gaps == 2 ** oracle.bits(tensor["data_type"]) - 1).all(), "wrote into a gap"
            before[uid][spans[uid]] = outputs[uid]
        assert np.array_equal(after, before[uid]), f"wrote outside the outputs, at uid {uid}"
    return outputs


def block_of(node, dims, scale_dims):
    sizes = node["block_size"]
    if len(sizes) > 1:
        return [1] * (len(dims) - len(sizes)) + sizes
    return [sizes[0] if have != want else 1 for have, want in zip(dims, scale_dims, strict=True)]


POINTWISE = {
    "add": np.add,
    "mul": np.multiply,
    "identity": np.positive,
    "swish_fwd": oracle.silu,
    "relu_fwd": oracle.ACTIVATIONS["relu"],
    "gelu_approx_tanh_fwd": oracle.ACTIVATIONS["gelu_tanh"],
}


def evaluate(node, inputs, is_folded):
    """A node's exact value and the error that it may have, from those of its inputs by port."""
    if node["type"] == "BlockScaleDequantizeAttributes":
        x, scale = inputs["x"][0], inputs["scale"][0]
        value = x * oracle.expand(scale, block_of(node, x.shape, scale.shape), x.shape)
        value = value * inputs.get("global_scale", [1])[0]
        return value, np.abs(value) * 2.0**-22
    if node["type"] == "MatmulAttributes":
        (a, a_error), (b, b_error) = inputs["a"], inputs["b"]
        batch = np.maximum(a.shape[:-2], b.shape[:-2]).astype(int)

        def spread(x):
            return oracle.expand(x, batch // np.array(x.shape[:-2], int), batch)

        a, a_error, b, b_error = map(spread, (a, a_error, b, b_error))
        e = 2.0**-5 if is_folded else max(a.shape[-1], 64) * 2.0**-23
        error = (e * np.abs(a) + a_error) @ np.abs(b) + np.abs(a) @ b_error
        # Nothing is promised of sums that may leave FP32's range.
        return a @ b, np.where(np.abs(a) @ np.abs(b) > oracle.largest("float"), np.inf, error)
    if node["type"] == "SliceAttributes":
        part = slice(node["start"], node.get("end"), node.get("step"))
        return tuple(each[..., part] for each in inputs["x"])
    mode = node["inputs"]["operation"]
    value = POINTWISE[mode](*(value for value, _ in inputs.values()))
    if mode == "mul":
        (a, a_error), (b, b_error) = inputs.values()
        error = (np.abs(a) + a_error) * b_error + a_error * np.abs(b)
        is_beyond = np.isinf(a_error + b_error) | (np.abs(value) > oracle.largest("float"))
        error = np.where(is_beyond, np.inf, error)
    else:
        error = 1.2 * sum(error for _, error in inputs.values())
    return value, error + 1e-6 * (np.abs(value) + ("fwd" in mode))


def check(target, graph, rng):
    """On ordinary random inputs."""
    written = {uid for node in graph["nodes"] for uid in node["outputs"].values()}
    scales = {
        uid for node in graph["nodes"] for key, uid in node["inputs"].items() if "scale" in key
    }
    inputs = [each for each in graph["tensors"] if each["uid"] not in written]
    check_on(target, graph, {t["uid"]: random_buffer(t, t["uid"] in scales, rng) for t in inputs})


@np.errstate(over="ignore", invalid="ignore")
def check_on(target, graph, inputs):
    """For graphs of dequantize, matmul, slice and the pointwise modes above."""
    tensors = {tensor["uid"]: tensor for tensor in graph["tensors"]}
    producers = {uid: node for node in graph["nodes"] for uid in node["outputs"].values()}
    plan = build(target, graph)
    buffers = inputs | execute(target, graph, inputs, plan)
    is_folded = any("fold" in step for step in plan.steps)

    def stored(uid):
        return oracle.decode(tensors[uid]["data_type"], read_codes(tensors[uid], buffers[uid]))

    def computed(uid):
        node = producers[uid]
        ports = {
            k.removesuffix("_tensor_uid"): v
            for k, v in sorted(node["inputs"].items())
            if "uid" in k and v is not None
        }
        return evaluate(node, {port: as_read(source) for port, source in ports.items()}, is_folded)

    def as_read(uid):
        if "value" in tensors[uid]:
            return np.float64(tensors[uid]["value"]), 0
        return (stored(uid), np.zeros(tensors[uid]["dims"])) if uid in buffers else computed(uid)

    for uid in buffers.keys() - inputs.keys():
        name = tensors[uid]["data_type"]
        exact, error = computed(uid)
        if oracle.bits(name) <= 8:
            exact = np.clip(exact, -oracle.largest(name), oracle.largest(name))
        bound = error + oracle.last_place(exact, oracle.TYPES[name])
        found = stored(uid)
        overflows = np.isinf(found) & (np.sign(found) * exact + bound > oracle.largest(name))
        is_right = (np.abs(found - exact) <= bound) | overflows | np.isinf(error)
        # Types of fewer than 8 bits have no NaN.
        is_right |= np.isnan(exact) & (np.isnan(found) | (oracle.bits(name) < 8))
        assert is_right.all(), (plan.steps, found[~is_right][:3], exact[~is_right][:3])
