"""Whole models: quantize_, and checkpoints to and from transformers and compressed-tensors."""

import copy
import json

import pytest

import blockscale as bs
from blockscale._cli import main
from checkpoint_files import distance, logits_of, safetensors, small_model, torch

transformers = pytest.importorskip("transformers")
nn = torch.nn


def emulated(model, names, form):
    """A copy whose layers have the values of quantized weights."""
    model = copy.deepcopy(model)
    for name in names:
        module = model.get_submodule(name)
        is_transposed = type(module).__name__ in ("Conv1D", "GptOssExperts")
        for own, weight in module.named_parameters():
            if not own.endswith("bias"):
                weight.data = bs.quantize(weight, form, -2 if is_transposed else -1).dequantize()
    return model


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "qwen3_moe"])
@pytest.mark.parametrize("form", ["mxfp4", "nvfp4", "mxfp6_e3m2"])
def test_quantize_then_save_and_load(tuned, kind, form, tmp_path):
    plain = small_model(kind)
    model = copy.deepcopy(plain).to(tuned.device)
    report = bs.torch.quantize_(model, form)
    assert report.skipped == (
        {"lm_head": "its weight is tied to transformer.wte.weight"} if kind == "gpt2" else {}
    )
    assert len(report.quantized) == {"llama": 15, "gpt2": 8}.get(kind, 11)
    logits = logits_of(model)
    assert distance(logits, logits_of(emulated(plain, report.quantized, form))) < 1e-4
    assert distance(logits, logits_of(plain)) > 1e-2

    bs.save(tmp_path / "m.safetensors", bs.torch.tensors_of(model))
    fresh = small_model(kind, initializer_range=0.2).to(tuned.device)
    assert bs.torch.load_(fresh, tmp_path).quantized == report.quantized
    assert torch.equal(logits_of(fresh), logits)
    model.save_pretrained(tmp_path / "folder", save_original_format=False)
    again = bs.torch.from_pretrained(tmp_path / "folder", tuned.device, torch.float32)
    assert torch.equal(logits_of(again), logits)
    folder, wide = str(tmp_path / "folder"), str(tmp_path / "wide")
    assert main(["dequantize", folder, wide, "--dtype", "float32", "-q"]) == 0
    assert distance(logits_of(pretrained(wide, "auto")), logits) < 1e-4
    for each in (model, fresh, again) if kind == "gpt2" else ():
        assert each.lm_head.weight is each.transformer.wte.weight


def test_what_is_skipped_and_why():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    names = ("ok", "tied", "twin", "named", "hooked")
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in names})
    model.update(
        {
            "odd": nn.Linear(48, 8),
            "own": Doubling(32, 8),
            "wide": nn.Linear(32, 8).double(),
            "block": nn.TransformerEncoderLayer(32, 2, 32),
            "again": model.ok,
        }
    )
    model.twin.weight = model.tied.weight
    model.hooked.register_forward_hook(lambda *_: "hooked")
    report = bs.torch.quantize_(model, skip=["nam*"])
    assert report.quantized == ["ok", "hooked"]
    assert model.again is model.ok
    assert model.twin.weight is model.tied.weight
    assert model.hooked(torch.ones(32)) == "hooked"
    reasons = {
        "tied": "twin.weight",
        "twin": "tied.weight",
        "named": "skip",
        "odd": "48 inputs",
        "own": "Doubling",
        "wide": "float64",
        "block.self_attn.out_proj": "forward",
        "block.linear1": "directly",
        "block.linear2": "directly",
    }
    assert report.skipped.keys() == reasons.keys()
    assert all(reason in report.skipped[name] for name, reason in reasons.items())
    assert "already" in bs.torch.quantize_(model).skipped["ok"]


def test_experts_with_another_gate_are_left():
    for model in (small_model("qwen3_moe", hidden_act="gelu"), small_model("gpt_oss")):
        model.model.layers[0].mlp.experts.limit = 9.0
        assert "activation" in bs.torch.quantize_(model).skipped["model.layers.0.mlp.experts"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "weights is 'int3'"),
        ({"activations": "int3"}, "activations is 'int3'"),
        ({"weights": "nvfp4", "rule": "floor"}, "rule is 'floor'"),
        ({"skip": "lm_haed"}, "skip is 'lm_haed'"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = nn.Sequential(nn.Linear(32, 32))
    with pytest.raises(bs.Error, match=message):
        bs.torch.quantize_(model, **options)
    assert type(model[0]) is nn.Linear
    with pytest.raises(bs.Error, match="single Linear"):
        bs.torch.quantize_(model[0])


def test_lora_trains_on_frozen_weights(tuned):
    peft = pytest.importorskip("peft")
    plain = small_model("llama")
    model = copy.deepcopy(plain).to(tuned.device)
    plain = emulated(plain, bs.torch.quantize_(model).quantized, "mxfp4")
    gradients = []
    for each in (model, plain):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(each, peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
        trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
        for parameter in trained:
            parameter.data.copy_(torch.linspace(-0.1, 0.1, parameter.numel()).view(parameter.shape))
        ids = torch.arange(24, device=each.device)[None]
        adapted(ids, labels=ids).loss.backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in trained]))
    assert distance(*gradients) < 1e-4


@pytest.fixture
def gpt_oss_folder(tmp_path):
    """In the layout that OpenAI publishes."""
    model = small_model("gpt_oss", torch.bfloat16)
    state = {}
    for name, value in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            q = bs.quantize(value.mT, "mxfp4")
            state |= {f"{name}_blocks": q.data.unflatten(-1, (-1, 16)), f"{name}_scales": q.scales}
        else:
            state[name] = value
    model.config.architectures = [type(model).__name__]
    model.config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": []}
    model.config.save_pretrained(folder := tmp_path / "oss")
    safetensors.save_file(state, folder / "model.safetensors", {"format": "pt"})
    return folder


def pretrained(folder, dtype=torch.float32, **options):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **options
    )
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    return model


def test_gpt_oss_gives_the_logits_of_its_dequantized_model(tuned, gpt_oss_folder):
    widened = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    theirs = pretrained(gpt_oss_folder, torch.bfloat16, **widened).cpu()
    rounded, exact = logits_of(theirs), logits_of(theirs.float())
    model = bs.torch.from_pretrained(gpt_oss_folder, tuned.device)
    experts = model.model.layers[1].mlp.experts
    assert (experts.down_proj.weight.format, experts.down_proj.weight.shape) == (
        "mxfp4",
        (4, 64, 64),
    )
    assert all(each.ndim < 3 for each in model.parameters())

    def typical_error(logits):
        """Rounding sends a few tokens to other experts."""
        return ((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).median()

    assert typical_error(logits_of(model)) < 1.25 * typical_error(rounded)
    assert distance(logits_of(model.float()), exact) < 1e-4
    assert model.generate(
        torch.zeros(1, 2, dtype=torch.long, device=tuned.device), min_new_tokens=3, max_new_tokens=3
    ).shape == (1, 5)

    assert (
        main(["dequantize", str(gpt_oss_folder), str(plain := gpt_oss_folder.with_name("plain"))])
        == 0
    )
    assert distance(logits_of(pretrained(plain)), exact) < 1e-4


SCHEMES = {
    "mxfp4": "MXFP4A16",
    "mxfp6_e2m3": "MXFP6A16",
    "mxfp8_e4m3": "MXFP8A16",
    "nvfp4": "NVFP4A16",
}


def widened_by_compressed_tensors(folder):
    pytest.importorskip("compressed_tensors")
    return pretrained(
        folder,
        torch.bfloat16,
        quantization_config=transformers.CompressedTensorsConfig(dequantize=True),
    )


def assert_same_weights(ours, theirs, form):
    layers = [
        (name, each) for name, each in ours.named_modules() if isinstance(each, bs.torch.Linear)
    ]
    assert len(layers) == 14
    for name, layer in layers:
        assert layer.weight.format == form
        have, want = layer.weight.dequantize(), theirs.get_submodule(name).weight.detach().float()
        torch.testing.assert_close(have, want, atol=0, rtol=2**-7 if form == "nvfp4" else 0)


@pytest.mark.parametrize("form", SCHEMES)
@pytest.mark.parametrize("is_tied", [False, True])
def test_transformers_reads_what_the_command_writes(form, is_tied, tmp_path):
    small_model("llama", torch.bfloat16, tie_word_embeddings=is_tied).save_pretrained(
        tmp_path / "a", max_shard_size="50kB"
    )
    assert main(["quantize", str(tmp_path / "a"), str(tmp_path / "b"), "--format", form]) == 0
    ours = bs.torch.from_pretrained(tmp_path / "b")
    assert_same_weights(ours, widened_by_compressed_tensors(tmp_path / "b"), form)
    assert distance(logits_of(ours), logits_of(pretrained(tmp_path / "b", torch.bfloat16))) < 0.03


@pytest.mark.parametrize(
    ("kind", "form"),
    [("llama", "mxint8"), ("gpt2", "mxfp4"), ("gpt_oss", "mxfp4"), ("qwen3_moe", "nvfp4")],
)
def test_the_command_agrees_with_swapping_layers(kind, form, tmp_path):
    (model := small_model(kind)).save_pretrained(tmp_path / "a")
    assert main(["quantize", str(tmp_path / "a"), str(tmp_path / "b"), "--format", form]) == 0
    assert main(["dequantize", str(tmp_path / "b"), str(tmp_path / "c"), "--dtype", "float32"]) == 0
    logits = logits_of(bs.torch.from_pretrained(tmp_path / "b", dtype=torch.float32))
    assert distance(logits, logits_of(pretrained(tmp_path / "c"))) < 1e-4
    if kind != "qwen3_moe":  # Its checkpoint has a global scale for each expert.
        bs.torch.quantize_(model, form, skip="lm_head")
        assert distance(logits, logits_of(model)) < 1e-4
        with pytest.raises(ValueError, match="blockscale"):
            widened_by_compressed_tensors(tmp_path / "b")


@pytest.mark.parametrize("form", SCHEMES)
def test_reading_what_compressed_tensors_writes(form, tmp_path):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, utils

    model = small_model("llama", torch.bfloat16)
    apply_quantization_config(
        model, QuantizationConfig(config_groups={SCHEMES[form]: ["Linear"]}, ignore=["lm_head"])
    )
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        weights, factor = module.quantization_scheme.weights, None
        if form == "nvfp4":
            factor = module.weight_global_scale.data = utils.generate_gparam(
                *module.weight.data.aminmax()
            )
        ranges = module.weight.data.unflatten(1, (-1, weights.group_size)).aminmax(dim=2)
        module.weight_scale.data = utils.calculate_qparams(*ranges, weights, factor)[0]
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_same_weights(
        bs.torch.from_pretrained(tmp_path), widened_by_compressed_tensors(tmp_path), form
    )


def test_a_checkpoint_that_does_not_fit_changes_nothing(gpt_oss_folder):
    model, tensors = small_model("gpt_oss"), bs.load(gpt_oss_folder)
    before, name = logits_of(model), "model.layers.1.mlp.experts.down_proj.weight"
    for changed, message in (
        (tensors | {"extra": torch.ones(1)}, "'extra' has no place"),
        (tensors | {name: tensors[name][:3]}, r"has shape \(3, 64, 64\)"),
        (
            {key: tensors[key] for key in tensors if key != "model.norm.weight"},
            "'model.norm.weight' is missing",
        ),
    ):
        with pytest.raises(bs.Error, match=message):
            bs.torch.load_(model, changed)
    assert torch.equal(logits_of(model), before)
    config = gpt_oss_folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["pipeline"]}))
    with pytest.raises(bs.Error, match="no architecture"):
        bs.torch.from_pretrained(gpt_oss_folder)


@pytest.mark.parametrize(
    ("kind", "options", "is_read"),
    [
        ("mixtral", ["--format", "mxfp4"], True),
        ("mixtral", ["--format", "nvfp4"], False),
        ("phimoe", ["--format", "mxfp4"], True),
        ("qwen3_moe", ["--format", "nvfp4"], False),
        ("qwen3_moe", ["--format", "nvfp4", "--skip", "experts"], None),
        ("granitemoe", ["--format", "mxfp8"], True),
        ("llama4_text", ["--format", "mxfp8"], None),
        ("gpt_neox", ["--format", "mxfp4"], True),
        ("bert", ["--format", "mxfp8"], True),
        ("ctrl", ["--format", "mxfp4"], None),
        ("llama", ["--format", "mxfp8", "--include", "lm_head"], True),
        ("llama", ["--format", "mxfp8", "--include", "embed_tokens"], False),
    ],
)
def test_transformers_agrees_or_refuses(kind, options, is_read, tmp_path):
    pytest.importorskip("compressed_tensors")
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 64}
    small_model(kind, **sizes, dff=64, pad_token_id=0).save_pretrained(tmp_path / "a")
    a, b, c = (str(tmp_path / name) for name in "abc")
    assert (
        main(["quantize", a, b, *options]) == main(["dequantize", b, c, "--dtype", "float32"]) == 0
    )
    exact = logits_of(pretrained(c))
    assert distance(logits_of(bs.torch.from_pretrained(b, dtype=torch.float32)), exact) < 1e-4
    if is_read:
        assert distance(logits_of(pretrained(b, torch.bfloat16)), exact) < 0.2
    elif is_read is not None:  # On the others, it stops with errors of its own.
        with pytest.raises(ValueError, match="blockscale"):
            pretrained(b)
    assert not isinstance(bs.load(b).get("transformer.w.weight"), bs.Tensor)


def test_transformers_refuses_what_a_swapped_model_saves(tmp_path):
    pytest.importorskip("compressed_tensors")
    bs.torch.quantize_(model := small_model("llama"))
    model.save_pretrained(tmp_path / "a")
    bs.torch.from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "b")
    for name in "ab":
        with pytest.raises(ValueError, match="blockscale"):
            pretrained(tmp_path / name)


def test_tied_tensors_must_agree():
    model = small_model("llama", tie_word_embeddings=True)
    bs.torch.load_(model, state := copy.deepcopy(model.state_dict()))
    with pytest.raises(bs.Error, match="differ, but the model ties them"):
        bs.torch.load_(model, state | {"lm_head.weight": state["lm_head.weight"] + 1})


def test_a_loaded_model_has_weights_of_its_own():
    first, second, other = (
        small_model("llama", initializer_range=each) for each in (0.1, 0.2, 0.3)
    )
    for each in (first, other):
        bs.torch.quantize_(each)
    before = logits_of(first)
    bs.torch.load_(second, bs.torch.tensors_of(first))
    second.load_state_dict(other.state_dict())
    assert torch.equal(logits_of(first), before)
    assert torch.equal(logits_of(first.type(torch.float32)), before)


def test_adapters_and_mixers_keep_their_layers():
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=32, target_modules=["q_proj"])
    report = bs.torch.quantize_(peft.get_peft_model(small_model("llama"), settings))
    assert (len(report.quantized), set(report.skipped.values())) == (
        15,
        {"it is part of an adapter"},
    )
    model = copy.deepcopy(plain := small_model("mamba", time_step_rank=32))
    names = bs.torch.quantize_(model).quantized
    assert names
    assert distance(logits_of(model), logits_of(emulated(plain, names, "mxfp4"))) < 1e-4


def test_what_a_model_keeps_in_float32_stays_so(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=64, d_ff=64, num_layers=1, num_heads=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "a")
    assert main(["quantize", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    model = bs.torch.from_pretrained(tmp_path / "b", dtype=torch.float16)
    layers = model.encoder.block[0].layer[1].DenseReluDense
    assert (type(layers.wi), type(layers.wo)) == (bs.torch.Linear, nn.Linear)
    assert layers.wo.weight.dtype == torch.float32
    with pytest.raises(bs.Error, match="dtype is 'auto'"):
        bs.torch.from_pretrained(tmp_path / "b", dtype="auto")
