"""bs.torch's modules: results, gradients, compilation, moves and state."""

import copy
import io

import numpy as np
import pytest

import blockscale as bs
import oracle
from checkpoint_files import assert_same_bits, distance, safetensors, torch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def real(q):
    return torch.from_numpy(oracle.real(q))


def layer_of(device, form="mxfp4", n=96, k=128, **options):
    weights = bs.quantize(torch.randn(n, k, device=device) / k**0.5, form)
    return bs.torch.Linear(weights, torch.nn.Parameter(torch.randn(n, device=device)), **options)


def leaves(*arrays):
    return [each.detach().cpu().double().requires_grad_() for each in arrays]


@pytest.mark.parametrize("form", oracle.FORMATS)
@pytest.mark.parametrize("activations", [None, "mxfp8"])
@pytest.mark.parametrize("compiles", [False, True])
def test_results_and_gradients(tuned, form, activations, compiles):
    layer = layer_of(
        tuned.device, form, activations=activations, rule="floor" if activations else "rceil"
    )
    x = torch.randn(2, 5, 128, device=tuned.device, requires_grad=True)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
    gradient = torch.randn(2, 5, 96)
    (result := run(x)).backward(gradient.to(tuned.device))

    seen = real(bs.quantize(x, activations, rule="floor")) if activations else x
    seen, bias = leaves(seen, layer.bias)
    (exact := seen @ real(layer.weight).T + bias).backward(gradient.double())
    for have, want in ((result, exact), (x.grad, seen.grad), (layer.bias.grad, bias.grad)):
        assert distance(have.detach(), want.detach()) < 2e-5
    with torch.inference_mode():
        assert torch.equal(run(x), result)


@pytest.mark.parametrize("activation", [name for name in oracle.ACTIVATIONS if name])
def test_an_activation_is_the_same_with_gradients(tuned, activation):
    layer = layer_of(tuned.device, activation=activation)
    x = 5 * torch.randn(9, 128, device=tuned.device)
    with torch.no_grad():
        fused = layer(x)
    assert distance(layer(x).detach(), fused) < 1e-5


def experts_exactly(module, x, indices, weights):
    result = torch.zeros_like(x)
    for token, slot in np.ndindex(indices.shape):
        if (expert := int(indices[token, slot])) < module.num_experts:
            up, down = module.gate_up_proj, module.down_proj
            gate, value = (
                real(up.weight[expert]) @ x[token] + up.bias[expert].detach().cpu()
            ).chunk(2)
            hidden = gate * gate.sigmoid() * value
            result[token] += weights[token, slot] * (
                real(down.weight[expert]) @ hidden + down.bias[expert].detach().cpu()
            )
    return result


def experts_of(device, form):
    up, down = (
        bs.quantize(torch.randn(5, *shape, device=device) / 8, form)
        for shape in ((192, 64), (64, 96))
    )
    return bs.torch.Experts(up, down, *(torch.randn(5, n, device=device) for n in (192, 64)))


@pytest.mark.parametrize("form", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("compiles", [False, True])
def test_experts(tuned, form, dtype, compiles):
    module = experts_of(tuned.device, form)
    module.down_proj.bias.requires_grad_()
    x, weights = (
        torch.randn(13, n, device=tuned.device, dtype=dtype, requires_grad=True) for n in (64, 2)
    )
    indices = torch.randint(1, 6, (13, 2), device=tuned.device)
    run = torch.compile(module, fullgraph=True, backend="aot_eager") if compiles else module
    (result := run(x, indices, weights)).sum().backward()
    exact_x, exact_weights = leaves(x, weights)
    (exact := experts_exactly(module, exact_x, indices, exact_weights)).sum().backward()
    shares = torch.zeros(6).double().index_add(0, indices.flatten().cpu(), exact_weights.flatten())
    with torch.no_grad():
        for have, want in (
            (result, exact),
            (run(x, indices, weights), exact),
            (x.grad, exact_x.grad),
            (weights.grad, exact_weights.grad),
            (module.down_proj.bias.grad, shares[:5, None].expand(5, 64)),
        ):
            assert distance(have, want) < (2e-5 if dtype == torch.float32 else 1e-2)


def test_inductor_compiles_a_model_for_any_number_of_rows(tuned):
    model = torch.nn.Sequential(
        layer_of(tuned.device, "nvfp4"),
        torch.nn.ReLU(),
        layer_of(tuned.device, "mxfp8", 32, 96, activations="mxfp8"),
    )
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for rows in (3, 70):
            x = torch.randn(rows, 128, device=tuned.device).bfloat16()
            assert torch.equal(compiled(x), model(x))


def uses_every_function(x, w, stack, offsets, out):
    q = bs.quantize(x, "mxfp8", rule="even")
    rows = bs.quantize(x, "nvfp4", global_scale="row")
    return (
        q,
        rows,
        rows.dequantize(torch.bfloat16),
        bs.quantize(x.T, "nvfp4", axis=0, global_scale=0.01, scale_layout="swizzled"),
        bs.linear(q, w, activation="swiglu", out_dtype="bfloat16"),
        bs.linear(x, w, quantize_input="mxfp4", bias=x[0, :64], out_dtype="nvfp4"),
        bs.matmul(x[0], w.T, alpha=2, out_dtype=torch.float16),
        bs.matmul(q, stack.mT, out_dtype="mxfp6_e2m3"),
        bs.grouped_linear(x, stack, offsets, residual=x[:, :32]),
        bs.linear(x, w, out=out),
    )


def test_the_functions_compile_whole(tuned):
    w, stack = (
        bs.prepare(bs.quantize(torch.randn(*shape, 128, device=tuned.device), "mxfp4"))
        for shape in ((64,), (2, 32))
    )
    offsets = torch.tensor([2, 6], dtype=torch.int32, device=tuned.device)
    compiled = torch.compile(uses_every_function, fullgraph=True)
    for rows in (6, 9):
        x = torch.randn(rows, 128, device=tuned.device)
        outs = torch.full((2, rows, 64), torch.nan, device=tuned.device)
        results = (
            compiled(x, w, stack, offsets, outs[0]),
            uses_every_function(x, w, stack, offsets, outs[1]),
        )
        for have, want in zip(*results, strict=True):
            if isinstance(have, bs.Tensor):
                assert_same_bits(have.dequantize(), want.dequantize())
            else:
                assert_same_bits(have, want)
        assert torch.equal(*outs)


def test_compiled_code_keeps_the_fold_table(gpu, prefer_route):
    prefer_route("fold")
    layer = layer_of("cuda", "mxfp8", 512, 1024, activations="mxfp8").requires_grad_(False)
    x = torch.randn(256, 1024, device="cuda").bfloat16()
    compiled = torch.compile(layer, fullgraph=True)
    compiled(x)
    with bs.record_plans() as plans:
        layer(x), compiled(x), layer(x.requires_grad_())
    assert len({plan._core for plan in plans}) == 1


@pytest.mark.parametrize("form", ["mxfp4", "mxfp8", "nvfp4"])
def test_a_cuda_graph_follows_new_inputs_routing_and_weights(gpu, form):
    def build():
        return torch.nn.ModuleList(
            [layer_of("cuda", form, 64, 64, activations="mxfp8"), experts_of("cuda", form)]
        )

    model = build()
    x, weights = (torch.randn(300, n, device="cuda").bfloat16() for n in (64, 2))
    indices = torch.randint(5, (300, 2), device="cuda")

    @torch.no_grad()
    def run(model):
        return model[1](model[0](x), indices, weights)

    run(model)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run(model)
    x.normal_(), indices.random_(5)
    model.load_state_dict((other := build()).state_dict())
    graph.replay()
    assert torch.equal(result, run(other))


@pytest.mark.parametrize("form", ["mxfp8", "nvfp4", "float scales"])
def test_moves_casts_and_copies_keep_the_values(tuned, form):
    if form == "float scales":
        codes = torch.randn(96, 128).to(torch.float8_e4m3fn)
        layer = bs.torch.Linear(bs.Tensor(codes, torch.rand(1, 1), "mxfp8", block=(128, 128)))
    else:
        layer = layer_of("cpu", form)
    values = real(layer.weight)
    torch.save(layer.to(tuned.device), stream := io.BytesIO())
    stream.seek(0)
    for each in (
        layer.half().bfloat16().float(),
        copy.deepcopy(layer),
        torch.load(stream, weights_only=False),
    ):
        assert each.weight.device.startswith(tuned.device)
        assert torch.equal(real(each.weight), values)
        assert (each.weight._fold is not None) == (tuned.device == "cuda" and form == "mxfp8")
    x = torch.randn(4, 128)
    assert (
        distance(
            layer.cpu()(x).detach(),
            x.double() @ values.T + (0 if layer.bias is None else layer.bias.detach()),
        )
        < 1e-5
    )


@pytest.mark.parametrize("form", ["mxfp8_e4m3", "mxfp8_e5m2", "nvfp4"])
@pytest.mark.parametrize("how", ["copy", "assign", "meta"])
def test_a_state_dict_carries_its_format(tuned, form, how, tmp_path):
    source, target = layer_of("cpu", form), layer_of(tuned.device, "mxfp8")
    safetensors.save_file(source.state_dict(), tmp_path / "m")
    assert_same_bits(bs.load(tmp_path / "m")["weight"], source.weight)
    state = safetensors.load_file(tmp_path / "m", tuned.device)
    (target.to("meta") if how == "meta" else target).load_state_dict(state, assign=how != "copy")
    x = torch.randn(4, 128)
    with torch.no_grad():
        assert distance(target(x.to(tuned.device)), source(x)) < 1e-5
        if how == "copy":
            state["weight_codes"].zero_()
            assert torch.equal(real(target.weight), real(source.weight))


def test_a_state_dict_that_does_not_fit_is_refused():
    layer, state = layer_of("cpu"), layer_of("cpu", "nvfp4").state_dict()
    del state["weight_factor"]
    for bad, message in (
        (layer_of("cpu", k=64).state_dict(), "expected \\(96, 128\\)"),
        (torch.nn.Linear(128, 96).state_dict(), "Missing key"),
        (state, "_factor array is missing"),
    ):
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(bad)


def test_autocast_and_swapped_buffers(tuned):
    layer, other = layer_of(tuned.device), layer_of(tuned.device)
    x = torch.randn(4, 128, device=tuned.device)
    with torch.autocast(tuned.device, torch.bfloat16):
        result = layer(x)
    assert torch.equal(result, layer(x.bfloat16()))
    state = dict(other.named_buffers()) | dict(other.named_parameters())
    assert torch.equal(torch.func.functional_call(layer, state, x), other(x))


def test_bad_arguments_are_named():
    w = bs.quantize(np.ones((8, 32), "f"), "mxfp4")
    stack = bs.quantize(np.ones((2, 32, 32), "f"), "mxfp4")
    for build, message in (
        (lambda: bs.torch.Linear(torch.ones(8, 32)), "expected a Tensor with 2 axes"),
        (lambda: bs.torch.Linear(w, torch.ones(7)), "bias has shape"),
        (lambda: bs.torch.Linear(w, activations="fp3"), "activations is 'fp3'"),
        (lambda: bs.torch.Linear(w, activations="nvfp4", rule="floor"), "rule is 'floor'"),
        (lambda: bs.torch.Linear(w)(torch.ones(2, 64)), "same K"),
        (lambda: bs.torch.Experts(stack, stack), "gate_up has shape"),
    ):
        with pytest.raises(bs.Error, match=message):
            build()


@pytest.mark.parametrize("form", [form for form in oracle.FORMATS if form != "mxint8"])
@pytest.mark.parametrize("shape", [(130, 96), (3, 128, 64)])
@pytest.mark.parametrize("swizzles", [False, True])
def test_to_and_from_torchao(form, shape, swizzles):
    formats = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    x = torch.randn(shape)
    if form == "nvfp4":
        theirs = NVFP4Tensor.to_nvfp4(
            x,
            per_tensor_scale=x.abs().max() / 2688,
            is_swizzled_scales=swizzles and len(shape) == 2,
        )
    else:
        element = {
            "mxfp8_e4m3": torch.float8_e4m3fn,
            "mxfp8_e5m2": torch.float8_e5m2,
            "mxfp4": torch.float4_e2m1fn_x2,
        }.get(form, form[2:])
        theirs = formats.MXTensor.to_mx(x, element, is_swizzled_scales=swizzles)
    for each in (theirs, *([theirs.t()] if len(shape) == 2 else [])):
        ours = bs.torch.from_torchao(each)
        assert ours.format == form
        torch.testing.assert_close(
            ours.dequantize(), each.dequantize(torch.float32), rtol=3e-7, atol=0
        )
        back = bs.torch.to_torchao(ours, torch.float32)
        assert torch.equal(back.dequantize(torch.float32), each.dequantize(torch.float32))


def test_what_torchao_cannot_hold_is_refused():
    x = torch.randn(4, 64)
    for q in (bs.quantize(x, "mxint8"), bs.quantize(x, "nvfp4", global_scale="row")):
        with pytest.raises(bs.Error, match="torchao has no"):
            bs.torch.to_torchao(q)


def test_experts_check_their_routing():
    module = experts_of("cpu", "mxfp4")
    x, weights, indices = torch.randn(8, 64), torch.rand(8, 2), torch.tensor([[1, -1]] * 8)
    assert torch.equal(
        module(x, indices, weights), module(x, indices.where(indices > 0, 9), weights)
    )
    for arguments, message in (
        ((x, weights, indices), "indices has dtype"),
        ((x, indices[:4], weights[:4]), "indices has shape"),
        ((x, indices[:, 0], weights), "indices has shape"),
        ((x, indices, weights[:, :1]), "weights has shape"),
        ((x, indices.numpy(), weights), "indices is of type ndarray"),
    ):
        with pytest.raises(bs.Error, match=message):
            module(*arguments)


def test_activations_need_a_quantized_layer():
    model = torch.nn.Sequential(torch.nn.Linear(32, 8))
    with pytest.raises(bs.Error, match="no quantized layer"):
        bs.torch.load_(model, model.state_dict(), activations="mxfp8")
    bs.torch.quantize_(model)
    assert model[0](input=torch.ones(2, 32)).shape == (2, 8)
