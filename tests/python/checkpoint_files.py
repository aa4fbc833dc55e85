"""Checkpoints for tests, written by other packages."""

import json

import numpy as np
import pytest

import blockscale as bs
import oracle

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")


def as_torch(array):
    array = np.array(array)
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def write(path, arrays, config=None, metadata=None):
    """With the safetensors package. A config goes beside the file."""
    path.parent.mkdir(exist_ok=True)
    safetensors.save_file({name: as_torch(each) for name, each in arrays.items()}, path, metadata)
    if config is not None:
        (path.parent / "config.json").write_text(json.dumps(config))
    return path


def random_codes(rng, form, shape, block=None):
    """Packed bytes, scale bytes, and the values that they mean before any global scale."""
    element = oracle.ELEMENTS[form]
    block = (1,) * (len(shape) - 2) + (block or (1, 16 if form == "nvfp4" else 32))
    codes = oracle.encode(element, rng.standard_normal(shape) * oracle.largest(element) / 2)
    counts = [-(-extent // size) for extent, size in zip(shape, block, strict=True)]
    scales = rng.integers(*((30, 90) if form == "nvfp4" else (118, 124)), counts, np.uint8)
    factors = oracle.decode("fp8_e4m3" if form == "nvfp4" else "fp8_e8m0", scales)
    values = oracle.decode(element, codes) * oracle.expand(factors, block, shape)
    return oracle.pack(codes, oracle.bits(element)), scales, values


def assert_same_bits(have, want):
    assert isinstance(have, bs.Tensor) == isinstance(want, bs.Tensor)
    if isinstance(want, bs.Tensor):
        assert (have.format, have.axis, have.block) == (want.format, want.axis, want.block)
        for part in ("data", "scales", "global_scale"):
            assert_same_bits(getattr(have, part), getattr(want.unswizzled(), part))
    elif want is None:
        assert have is None
    else:
        have, want = oracle.to_numpy(have), oracle.to_numpy(want)
        assert (have.dtype, have.shape, have.tobytes()) == (want.dtype, want.shape, want.tobytes())


def small_model(kind, dtype=torch.float32, **changes):
    """A random transformers model whose layers all matter to its logits."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.1}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
    if kind in ("gpt_oss", "qwen3_moe"):
        sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.eval()


def logits_of(model, tokens=24):
    ids = torch.randint(96, (2, tokens), generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        return model(ids.to(model.device)).logits.cpu().double()


def distance(have, want):
    return float((have.double().cpu() - want.double().cpu()).norm() / want.double().norm().cpu())
