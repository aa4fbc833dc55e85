"""bs.load on other makers' layouts, and on damaged files."""

import json
import re
import struct

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import oracle
from checkpoint_files import assert_same_bits, random_codes, safetensors, torch, write

E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
U8, I8 = np.uint8, np.int8


def quark(dtype, **more):
    scheme = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": dtype}}}
    return {"quantization_config": scheme | more}


def assert_loads(path, form, values, name="a.weight"):
    tensors = bs.load(path)
    assert (list(tensors), tensors[name].format) == ([name], form)
    np.testing.assert_allclose(tensors[name].dequantize(), values, rtol=2e-7)


@pytest.mark.parametrize(
    ("form", "codes", "code_type", "scales", "scale_type", "block", "config"),
    [
        ("mxfp4", "weight", I8, "scale", E8M0, None, None),
        ("mxfp8_e4m3", "weight", E4M3, "scale", E8M0, (128, 128), None),
        ("mxfp8_e4m3", "weight", E4M3, "scale", E8M0, (32, 32), None),
        ("mxfp8_e4m3", "weight", E4M3, "weight_scale_inv", U8, None, None),
        (
            "mxfp8_e4m3",
            "weight",
            E4M3,
            "weight_scale_inv",
            U8,
            (1, 128),
            {"quantization_config": {"weight_block_size": [1, 128]}},
        ),
        ("mxfp8_e4m3", "weight", E4M3, "weight_scale", U8, None, None),
        ("mxfp8_e5m2", "weight", ml_dtypes.float8_e5m2, "weight_scale", U8, None, None),
        ("mxfp4", "weight_packed", U8, "weight_scale", U8, None, None),
        ("mxfp4", "weight", U8, "weight_scale", U8, None, None),
        ("mxfp6_e2m3", "weight", U8, "weight_scale", U8, None, quark("fp6_e2m3")),
        (
            "mxfp6_e3m2",
            "weight",
            U8,
            "weight_scale",
            U8,
            None,
            quark("fp4", layer_quant_config={"*a": {"weight": {"dtype": "fp6_e3m2"}}}),
        ),
    ],
)
@pytest.mark.parametrize("shape", [(200, 288), (3, 40, 160)])
def test_each_naming(
    form, codes, code_type, scales, scale_type, block, config, shape, rng, tmp_path
):
    data, scale_bytes, values = random_codes(rng, form, shape, block)
    arrays = {f"a.{codes}": data.view(code_type), f"a.{scales}": scale_bytes.view(scale_type)}
    assert_loads(write(tmp_path / "m.safetensors", arrays, config), form, values)


@pytest.mark.parametrize("scales_shape", [(2, 3), (200, 1), (200,), (), (1,)])
def test_fp8_with_float_scales(scales_shape, rng, tmp_path):
    codes = rng.standard_normal((200, 288)).astype(E4M3)
    scales = rng.uniform(1, 2, scales_shape).astype("f")
    factors = (
        oracle.expand(scales, (128, 128), codes.shape)
        if scales_shape == (2, 3)
        else scales.reshape(-1, 1)
    )
    path = write(tmp_path / "m.safetensors", {"a.weight": codes, "a.weight_scale_inv": scales})
    assert_loads(path, "mxfp8_e4m3", codes.astype(float) * factors)


@pytest.mark.parametrize(
    ("codes", "name", "stored", "factor"),
    [
        ("weight_packed", "weight_global_scale", [8.0], 0.125),
        ("weight", "weight_scale_2", 8.0, 8),
        ("weight", "weight_scale_2", [2.0, 3.0], np.array([[[2]], [[3]]])),
    ],
)
def test_a_global_scale_divides_or_multiplies_by_its_name(
    codes, name, stored, factor, rng, tmp_path
):
    data, scales, values = random_codes(rng, "nvfp4", (2, 8, 48))
    arrays = {
        f"a.{codes}": data,
        "a.weight_scale": scales.view(E4M3),
        f"a.{name}": np.float32(stored),
    }
    assert_loads(write(tmp_path / "m.safetensors", arrays), "nvfp4", values * factor)


@pytest.mark.parametrize(
    ("prefix", "name"),
    [("e.down_proj_", "e.down_proj.weight"), ("mlp.mlp1_weight.", "mlp.mlp1.weight")],
)
def test_gpt_oss(prefix, name, rng, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    data, scales, _ = random_codes(rng, "mxfp4", (3, 10, 96))
    blocks = data.reshape(3, 10, 3, 16)
    values = convert_moe_packed_tensors(torch.from_numpy(blocks), torch.from_numpy(scales))
    path = write(tmp_path / "m.safetensors", {prefix + "blocks": blocks, prefix + "scales": scales})
    assert_loads(path, "mxfp4", oracle.real(values.mT), name)


def test_the_packed_type_of_safetensors(rng, tmp_path):
    data, scales, values = random_codes(rng, "mxfp4", (4, 64))
    arrays = {
        "a.weight": torch.from_numpy(data).view(torch.float4_e2m1fn_x2),
        "a.weight_scale": torch.from_numpy(scales),
    }
    safetensors.save_file(arrays, tmp_path / "m.safetensors")
    assert_loads(tmp_path, "mxfp4", values)


def zeros(*shape, dtype=U8):
    return np.zeros(shape, dtype)


ONE = np.ones(1, "f")
FP4 = {"a.weight_packed": zeros(4, 32), "a.weight_scale": zeros(4, 2)}
NVFP4 = {"a.weight_packed": zeros(4, 32), "a.weight_scale": zeros(4, 4, dtype=E4M3)}


@pytest.mark.parametrize(
    ("arrays", "config", "message"),
    [
        ({"a.weight": zeros(4, 48), "a.weight_scale": zeros(4, 2)}, None, "ambiguous: 6-bit"),
        ({"a.weight": zeros(4, 32), "a.weight_scale": zeros(4, 2)}, quark("fp6_e2m3"), "16 bytes"),
        ({"a.weight": zeros(4, 64), "a.weight_scale": zeros(4, 2)}, None, "no block-scaled layout"),
        ({"a.weight": zeros(4, 64, dtype=E4M3), "a.scale": zeros(4, 3)}, None, "expected blocks"),
        ({"a.weight": zeros(4, 64, dtype=E4M3)}, quark("fp8_e4m3"), "scales are missing"),
        ({"a.weight_packed": zeros(4, 32)}, None, "missing"),
        ({"a.weight_scale": zeros(4, 2)}, None, "rest is missing"),
        ({"a.scale": zeros(4, 2, dtype=E8M0)}, None, "rest is missing"),
        ({"a.weight_codes": zeros(4, 32)}, None, "rest is missing"),
        ({"a.down_proj_blocks": zeros(1, 4, 2, 16)}, None, "missing"),
        ({"a.down_proj_scales": zeros(1, 4, 2)}, None, "rest is missing"),
        ({"a.x_blocks": zeros(1, 4, 2, 16), "a.x_scales": zeros(1, 4, 3)}, None, "16 bytes"),
        (FP4 | {"a.weight_scale": zeros(5, 2)}, None, "scales has shape"),
        (FP4 | {"a.weight_packed": zeros(4, 8, dtype="i")}, None, "no block-scaled layout"),
        (FP4 | {"a.weight": zeros(4, 64, dtype="f")}, None, "ambiguous"),
        (FP4 | {"a.weight_scale_inv": zeros(4, 2)}, None, "ambiguous"),
        (FP4 | {"a.weight_global_scale": ONE}, None, "has the global scale"),
        (FP4 | {"a.weight_zero_point": zeros(4, 2) + 1}, None, "zero points"),
        (FP4 | {"a.weight_g_idx": zeros(64, dtype="i")}, None, "permuted"),
        (FP4 | {"a.weight_shape": np.array([4, 60])}, None, "says otherwise"),
        (NVFP4, None, "weight_global_scale' or .* is missing"),
        (NVFP4 | {"a.weight_global_scale": ONE, "a.weight_scale_2": ONE}, None, "ambiguous"),
        (NVFP4 | {"a.weight_global_scale": 0 * ONE}, None, "finite, positive"),
        (NVFP4 | {"a.weight_scale_2": np.ones(2, "f")}, None, "one F32 for each matrix"),
    ],
)
def test_what_is_ambiguous_or_inconsistent_is_named(arrays, config, message, tmp_path):
    path = write(tmp_path / "m.safetensors", arrays, config)
    with pytest.raises(bs.Error, match=rf"{re.escape(str(path))}: tensor 'a\..*{message}"):
        bs.load(path)


def test_plain_arrays_are_mapped_and_keep_their_names(rng, tmp_path):
    arrays = {
        "norm.weight": rng.standard_normal(5).astype(ml_dtypes.bfloat16),
        "norm.scale": np.float32(3),
        "fp8.weight": rng.standard_normal((3, 3)).astype(E4M3),
        "a.input_scale": ONE,
        "mask": np.array([True, False]),
        "empty": zeros(0, 7, dtype="q"),
    }
    path = write(tmp_path / "m.safetensors", arrays | FP4)
    before = path.read_bytes()
    for device in (None, "cpu"):
        tensors = bs.load(path, device)
        for name, array in arrays.items():
            assert isinstance(tensors[name], torch.Tensor if device else np.ndarray)
            assert_same_bits(tensors[name], np.asarray(array))
        codes = oracle.to_numpy(tensors["a.weight"].data)
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if str(path) in line]
        assert any(int(low, 16) <= codes.ctypes.data < int(high, 16) for low, high in spans)
    tensors["norm.weight"].zero_()
    assert path.read_bytes() == before


@pytest.fixture
def sharded(tmp_path, rng):
    data, scales, values = random_codes(rng, "mxfp4", (4, 64))
    places = {}
    for at, (name, array) in enumerate({"a.weight_packed": data, "a.weight_scale": scales}.items()):
        places[name] = write(tmp_path / f"m-{at + 1:05}-of-00002.safetensors", {name: array}).name
    index = tmp_path / "m.safetensors.index.json"
    index.write_text("\ufeff" + json.dumps({"weight_map": places}, indent=1), newline="\r\n")
    return index, values


def test_shards_with_an_index_or_without(sharded):
    index, values = sharded
    for path in (index, index.parent, str(index.parent)):
        assert_loads(path, "mxfp4", values)
    other = write(index.parent / "consolidated.safetensors", FP4)
    assert_loads(index.parent, "mxfp4", values)
    index.unlink()
    with pytest.raises(bs.Error, match="ambiguous, with both"):
        bs.load(index.parent)
    other.unlink()
    assert_loads(index.parent, "mxfp4", values)


def test_faults_among_shards(sharded):
    index, _ = sharded
    second = index.parent / "m-00002-of-00002.safetensors"
    for arrays, message in (
        (FP4, "'a.weight_packed' is also in"),
        ({"b": ONE}, "'a.weight_scale' is missing"),
    ):
        write(second, arrays)
        with pytest.raises(bs.Error, match=f"{second.name}: tensor {message}"):
            bs.load(index.parent)
    second.unlink()
    with pytest.raises(bs.Error, match=f"'a.weight_scale' is in {second.name}, which is missing"):
        bs.load(index.parent)
    index.write_text(json.dumps({"weight_map": {"a": "../m.safetensors"}}))
    with pytest.raises(bs.Error, match="beside the index"):
        bs.load(index.parent)
    index.unlink()
    with pytest.raises(bs.Error, match=f"{second.name}: there is no such file"):
        bs.load(index.parent)


def write_gguf(path, tensors, **options):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list(["a", "bc"])
    writer.add_token_scores([1.0, 2.0])
    values = {}
    for name, (type_name, array) in tensors.items():
        kind = gguf.GGMLQuantizationType[type_name]
        stored = gguf.quantize(array, kind)
        writer.add_tensor(name, stored, raw_dtype=kind)
        values[name] = gguf.dequantize(stored, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


@pytest.mark.parametrize("split", [0, 2])
def test_gguf(split, rng, tmp_path):
    kinds = ("MXFP4", "Q8_0", "Q4_1", "BF16", "F16", "F32")
    tensors = {
        f"{kind}.weight": (kind, oracle.family("student3", (3, 50, 4096), rng)) for kind in kinds
    }
    values = write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=split)
    for path in (tmp_path, max(tmp_path.iterdir())):
        loaded = bs.load(path)
        assert [loaded[name].format for name in list(tensors)[:2]] == ["mxfp4", "mxint8"]
        for name, want in values.items():
            np.testing.assert_array_equal(oracle.real(loaded[name]), want)


@pytest.fixture(params=["safetensors", "gguf"])
def small_file(request, rng, tmp_path):
    path = tmp_path / f"m.{request.param}"
    if request.param == "gguf":
        write_gguf(path, {"a.weight": ("MXFP4", oracle.family("normal", (16, 64), rng))})
        return path
    return write(path, NVFP4 | {"a.weight_global_scale": ONE})


def test_a_file_cut_anywhere_is_refused(small_file):
    whole = small_file.read_bytes()
    for length in range(len(whole)):
        small_file.write_bytes(whole[:length])
        with pytest.raises(bs.Error, match=re.escape(str(small_file))) as caught:
            bs.load(small_file)
    caught.match("tensor 'a.weight.*truncated")


def test_a_damaged_header_loads_or_is_refused(small_file, rng):
    whole = np.frombuffer(small_file.read_bytes(), U8)
    refused = 0
    for _ in range(1500):
        damaged = whole.copy()
        damaged[rng.integers(240)] = rng.choice([0, 1, 9, 48, 57, 255, rng.integers(256)])
        small_file.unlink()
        small_file.write_bytes(damaged.tobytes())
        try:
            bs.load(small_file)
        except bs.Error as error:
            refused += str(small_file) in str(error)
    assert refused > 500


@pytest.mark.parametrize(
    ("header", "size", "message"),
    [
        ('{"a":{"dtype":"U8","shape":[2],"data_offsets":[0,3]}}', 3, "its shape needs 2"),
        ('{"a":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}}', 3, "starts at 1"),
        ('{"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}', 3, "after its last tensor"),
        ('{"a":{"dtype":"U8","shape":[-2],"data_offsets":[0,2]}}', 2, "valid shape"),
        ('{"a":{"dtype":"F6_E2M3","shape":[4],"data_offsets":[0,3]}}', 3, "has type 'F6_E2M3'"),
        ('{"a":1,"a":2}', 0, "'a' is there twice"),
        ('{"a":[]}', 0, "valid shape"),
        ("[" * 100000, 0, "not valid JSON"),
    ],
    ids=range(8),
)
def test_bad_headers(header, size, message, tmp_path):
    (tmp_path / "m").write_bytes(struct.pack("<Q", len(header)) + header.encode() + bytes(size))
    with pytest.raises(bs.Error, match=message):
        bs.load(tmp_path / "m")


def test_paths_that_are_no_checkpoint(tmp_path):
    pointer = tmp_path / "pointer"
    pointer.write_text("version https://git-lfs.github.com/spec/v1\n")
    for path, message in (
        (tmp_path, "has no safetensors"),
        (tmp_path / "x", "no such file"),
        (pointer, "Git LFS"),
        (3, "expected a path"),
    ):
        with pytest.raises(bs.Error, match=message):
            bs.load(path)


def test_an_index_that_forgets_a_shard(sharded):
    index, _ = sharded
    names = json.loads(index.read_bytes())["weight_map"]
    index.write_text(json.dumps({"weight_map": {k: v for k, v in names.items() if "1-of" in v}}))
    with pytest.raises(bs.Error, match="lists no tensor of m-00002-of-00002"):
        bs.load(index.parent)


@pytest.mark.parametrize("block", [[96.0, 96.0], ["96", "96"], 96])
def test_a_block_size_that_is_no_list_of_integers(block, tmp_path):
    arrays = {
        "a.weight": np.ones((192, 192), ml_dtypes.float8_e4m3fn),
        "a.weight_scale_inv": np.ones((2, 2), np.float32),
    }
    config = {"quantization_config": {"weight_block_size": block}}
    with pytest.raises(bs.Error, match=r"config\.json: weight_block_size is"):
        bs.load(write(tmp_path / "model.safetensors", arrays, config))
