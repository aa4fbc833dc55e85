"""bs.save, read back by bs.load and by other packages."""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import oracle
from checkpoint_files import assert_same_bits, random_codes, safetensors, torch, write


def variety(target, form, rng):
    def values(*shape):
        return oracle.family("student3", shape, rng)

    data, scales, _ = random_codes(rng, form, (40, 96), (32, 32))
    matrix = target.quantize(values(130, 96), form)
    tensors = {
        "matrix.weight": matrix,
        "prepared.weight": bs.prepare(matrix),
        "slice.weight": matrix[3:9, 32:],
        "transposed.weight": matrix.T,
        "weight": target.quantize(values(64), form),
        "stack.weight": target.quantize(values(3, 5, 64), form),
        "middle.weight": target.quantize(values(3, 64, 5), form, axis=1),
        "swizzled.weight": target.quantize(values(5, 64), form, scale_layout="swizzled"),
        "empty.weight": target.quantize(values(0, 64), form),
        "squares.weight": target.wrap(data, scales, form, block=(32, 32)),
        "floats.weight": target.wrap(data, np.abs(values(40, 1)), form, block=96),
        "bias": target.put(values(7, 3).astype(ml_dtypes.bfloat16)).T,
        "größe": np.array(5),
    }
    if form == "nvfp4":
        tensors["rows.weight"] = target.quantize(values(5, 64), form, global_scale="row")
        tensors["tiny.weight"] = target.quantize(values(5, 64), form, global_scale=1e-42)
    return tensors


@pytest.mark.parametrize("form", oracle.FORMATS)
def test_everything_loads_back_bit_for_bit(tuned, form, rng, tmp_path):
    tensors, path = variety(tuned, form, rng), tmp_path / "m.safetensors"
    bs.save(path, tensors, {"note": "é"})
    for device in (None, tuned.device):
        loaded = bs.load(path, device)
        assert loaded.keys() == tensors.keys()
        for name, tensor in tensors.items():
            assert_same_bits(loaded[name], tensor)
    np.testing.assert_array_equal(
        oracle.real(loaded["prepared.weight"]), oracle.real(tensors["matrix.weight"])
    )
    assert_same_bits(safetensors.load_file(path)["bias"], tensors["bias"])
    assert os.listdir(tmp_path) == [path.name]


def test_a_global_scale_is_exact_though_its_reciprocal_is_stored(rng, tmp_path):
    x, path = oracle.family("normal", (2, 32), rng), tmp_path / "m.safetensors"
    factors = rng.uniform(1e-4, 1e-3, 100).astype("f")
    assert (1 / (1 / factors) != factors).any()
    bs.save(
        path,
        {
            f"{at}.weight": bs.quantize(x, "nvfp4", global_scale=float(each))
            for at, each in enumerate(factors)
        },
    )
    loaded, raw = bs.load(path), safetensors.load_file(path)
    for at, each in enumerate(factors):
        assert loaded[f"{at}.weight"].global_scale == each
        assert raw[f"{at}.weight_global_scale"].tolist() == [1 / each]

    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    raw["7.weight_global_scale"] = 2 * raw["7.weight_global_scale"]
    safetensors.save_file(raw, tmp_path / "edited", metadata)
    with pytest.raises(bs.Error, match=r"'7\.weight_packed'.*the metadata's is"):
        bs.load(tmp_path / "edited")


def test_version_1_stays_readable(tmp_path):
    """The file has what docs/checkpoints.md describes, and is not written by bs.save."""
    fields = {
        "version": 1,
        "format": "mxfp6_e3m2",
        "axis": 0,
        "block": [32, 1],
        "has_factor": False,
    }
    data, scales, values = random_codes(np.random.default_rng(0), "mxfp6_e3m2", (3, 64))
    fp4, fp4_scales, fp4_values = random_codes(np.random.default_rng(0), "nvfp4", (3, 64))

    def file(version):
        arrays = {
            "a.weight_format": np.frombuffer(
                json.dumps(fields | {"version": version}).encode(), "B"
            ),
            "a.weight_codes": data,
            "a.weight_block_scale": scales,
            "b.weight_packed": fp4,
            "b.weight_scale": fp4_scales.view(ml_dtypes.float8_e4m3fn),
            "b.weight_global_scale": np.float32([4]),
        }
        metadata = {"blockscale": '{"version": 1, "global_scales": {"b.weight": "3e800000"}}'}
        return write(Path(tmp_path, f"{version}.safetensors"), arrays, metadata=metadata)

    loaded = bs.load(file(1))
    np.testing.assert_array_equal(loaded["a.weight"].dequantize(), values.T)
    np.testing.assert_array_equal(loaded["b.weight"].dequantize(), fp4_values / 4)
    with pytest.raises(bs.Error, match="version is 2; expected 1; a newer"):
        bs.load(file(2))


def test_a_mapped_file_can_be_saved_over(rng, tmp_path):
    path, q = (
        tmp_path / "m.safetensors",
        bs.quantize(oracle.family("normal", (99, 640), rng), "mxfp4"),
    )
    bs.save(path, {"a.weight": q})
    path.chmod(0o600)
    old = bs.load(path)
    bs.save(path, {"first": np.ones(5000), **old})
    assert_same_bits(old["a.weight"], q)
    assert_same_bits(bs.load(path)["a.weight"], q)
    assert path.stat().st_mode & 0o777 == 0o600


Q = bs.quantize(np.ones((2, 32), "f"), "mxfp4")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"w": Q}, "<layer>.weight"),
        ({"a.weight": Q, "a.weight_scale": np.ones(1)}, "stored twice"),
        ({"a.weight": Q, "a.weight_scale_inv": np.ones(1)}, "ambiguous"),
        ({"a.weight": Q.data, "a.weight_scale": Q.scales}, "wrap those in a Tensor"),
        ({"a": [1.0]}, "of type list"),
        ({"a": np.array(["text"])}, "cannot hold"),
        ({"a": np.ones(2, ">f4")}, "cannot hold"),
        ({"a": torch.ones(2, device="meta")}, "meta"),
        ({"__metadata__": np.ones(1)}, "name"),
        ({1: np.ones(1)}, "name"),
        ([Q], "a dict"),
    ],
)
def test_a_refusal_leaves_the_old_file(tensors, message, tmp_path):
    path = tmp_path / "m.safetensors"
    path.write_bytes(b"old")
    with pytest.raises(bs.Error, match=message):
        bs.save(path, tensors)
    assert (os.listdir(tmp_path), path.read_bytes()) == ([path.name], b"old")


def test_paths_that_cannot_be_written(tmp_path):
    for path in (tmp_path, tmp_path / "no" / "m.safetensors", tmp_path / "m.gguf"):
        with pytest.raises(bs.Error, match=str(path)):
            bs.save(path, {"a.weight": Q})
