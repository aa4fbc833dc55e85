"""hipDNN's binary form from its JSON, by slot numbers. It shares nothing with our schema."""

import struct

import pytest

flatbuffers = pytest.importorskip("flatbuffers")

TYPES = """unset float half bfloat16 double uint8 int32 int8 fp8_e4m3 fp8_e5m2 fp8_e8m0 fp4_e2m1
    fp6_e2m3 fp6_e3m2 int4 int64 boolean fp8_e4m3_fnuz fp8_e5m2_fnuz"""
MODES = {"add": 2, "elu_fwd": 14, "gelu_approx_tanh_fwd": 19, "mul": 30, "relu_fwd": 34}
MODES |= {"binary_select": 4, "identity": 23, "softplus_fwd": 40, "swish_fwd": 44, "tanh_fwd": 47}
SCALARS = {"Float32Value": (1, "f"), "Float16Value": (2, "f"), "BFloat16Value": (3, "f")}
SCALARS |= {"Float8Value": (4, "B"), "Int32Value": (5, "i"), "Float64Value": (6, "d")}
SCALARS |= {"Int64Value": (7, "q"), "BoolValue": (8, "?")}
# Each node's tag, and its keys in the order of their slots.
NODES = {
    "PointwiseAttributes": (
        2,
        "operation relu_lower_clip relu_upper_clip relu_lower_clip_slope axis_tensor_uid"
        " in_0 in_1 in_2 out_0 swish_beta elu_alpha softplus_beta",
    ),
    "MatmulAttributes": (9, "a b c"),
    "BlockScaleDequantizeAttributes": (13, "x scale y block_size is_negative_scale"),
    "BlockScaleQuantizeAttributes": (14, "x y scale block_size axis transpose"),
}
CONVOLUTION = (5, "")


class Writer:
    """A field is None, or a pair of a FlatBuffers scalar type and a value."""

    def __init__(self):
        self.builder = flatbuffers.Builder()

    def table(self, *fields):
        self.builder.StartObject(len(fields))
        for slot, field in enumerate(fields):
            if field is not None and field[1] is not None:
                getattr(self.builder, f"Prepend{field[0]}Slot")(slot, field[1], None)
        return "UOffsetTRelative", self.builder.EndObject()

    def text(self, value):
        return "UOffsetTRelative", self.builder.CreateString(value)

    def vector(self, kind, values):
        size = 8 if kind == "Int64" else 4
        self.builder.StartVector(size, len(values), size)
        for value in reversed(values):
            getattr(self.builder, f"Prepend{kind}")(value)
        return "UOffsetTRelative", self.builder.EndVector()

    def tables(self, tables):
        return self.vector("UOffsetTRelative", [offset for _, offset in tables])

    def finish(self, *fields):
        self.builder.Finish(self.table(*fields)[1])
        return bytes(self.builder.Output())

    def scalar(self, tensor):
        if "value" not in tensor:
            return None, None
        tag, code = SCALARS[tensor["value_type"]]
        data = struct.pack(f"<{code}", tensor["value"])
        self.builder.Prep(len(data), len(data))
        for byte in reversed(data):
            self.builder.PrependUint8(byte)
        return ("Uint8", tag), ("UOffsetTRelative", self.builder.Offset())

    def tensor(self, tensor):
        return self.table(
            ("Int64", tensor["uid"] or None),
            self.text(tensor["name"]),
            type_of(tensor["data_type"]),
            self.vector("Int64", tensor["strides"]),
            self.vector("Int64", tensor["dims"]),
            ("Bool", tensor["virtual"]),
            *self.scalar(tensor),
            ("Bool", tensor.get("is_runtime_pass_by_value")),
            ("Int64", tensor.get("ragged_offset_tensor_uid")),
            ("Int64", tensor.get("alignment")),
            ("Int64", tensor.get("later")),
        )

    def setting(self, key, value):
        if key == "operation":
            return "Int8", MODES.get(value, value)
        if isinstance(value, list):
            return self.vector("Int32", value)
        kinds = {bool: "Bool", float: "Float32"}
        return "Int32" if key == "block_size" else kinds.get(type(value), "Int64"), value

    def node(self, node):
        tag, keys = NODES.get(node["type"], CONVOLUTION)
        flat = node | node["inputs"] | node["outputs"]
        settings = (
            self.setting(key, flat.get(key, flat.get(f"{key}_tensor_uid")))
            for key in [*keys.split(), "later"]
        )
        attributes = self.table(*settings)
        return self.table(
            self.text(node["name"]), type_of(node["compute_data_type"]), ("Uint8", tag), attributes
        )


def type_of(name):
    return "Int8", TYPES.split().index(name) if isinstance(name, str) else name


def to_wire(graph):
    """The key "later" fills the first slot that hipDNN does not have."""
    writer = Writer()
    return writer.finish(
        writer.text(graph["name"]),
        *(type_of(graph[f"{role}_data_type"]) for role in ("compute", "intermediate", "io")),
        writer.tables([writer.tensor(each) for each in graph["tensors"]]),
        writer.tables([writer.node(each) for each in graph["nodes"]]),
        ("Int64", graph.get("preferred_engine_id")),
        ("Bool", graph.get("is_override_shape_enabled")),
    )


def engine_config(engine_id, knobs=()):
    writer = Writer()
    return writer.finish(
        ("Int64", engine_id), writer.tables([writer.table(writer.text(each)) for each in knobs])
    )


def engine_of_details(data):
    table = flatbuffers.table.Table(data, int.from_bytes(data[:4], "little"))
    return table.GetSlot(4, 0, flatbuffers.number_types.Int64Flags)
