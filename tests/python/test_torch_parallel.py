"""Row- and column-parallel layers in two gloo processes."""

import datetime
import os

import pytest

import blockscale as bs
import oracle
from checkpoint_files import distance, torch


def check_pair(form, rank, joins, compiles):
    """160 hidden values are five MX blocks, so the shards differ in size."""
    torch.manual_seed(0)
    weights = [bs.quantize(torch.randn(shape) / 8, form) for shape in ((160, 64), (40, 160))]
    biases = [torch.randn(n) for n in (160, 40)]
    model = torch.nn.Sequential(
        bs.torch.ColumnParallelLinear(weights[0], biases[0], gather_output=joins),
        torch.nn.Tanh(),
        bs.torch.RowParallelLinear(weights[1], biases[1], input_is_parallel=not joins),
    )
    width = 80 if form == "nvfp4" else (64, 96)[rank]
    assert (model[0].weight.shape, model[2].weight.shape) == ((width, 64), (40, width))
    assert model[0].weight.data.untyped_storage().nbytes() < weights[0].data.nbytes

    x = torch.randn(2, 3, 64, requires_grad=True)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiles else model
    (result := run(x)).square().sum().backward()
    exact_x = x.detach().double().requires_grad_()
    up, down = (torch.from_numpy(oracle.real(each)) for each in weights)
    (exact := (exact_x @ up.T + biases[0]).tanh() @ down.T + biases[1]).square().sum().backward()
    assert distance(result.detach(), exact.detach()) < 1e-5
    assert distance(x.grad, exact_x.grad) < 1e-5


def process(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(seconds=120), 2, rank
    )
    for form in oracle.FORMATS:
        for joins in (False, True):
            check_pair(form, rank, joins, compiles=form == "mxfp4")
    with pytest.raises(bs.Error, match="one for each of 2 processes"):
        bs.torch.RowParallelLinear(bs.quantize(torch.ones(8, 32), "mxfp4"))
    torch.distributed.destroy_process_group()


def test_two_processes(tmp_path):
    torch.multiprocessing.spawn(process, (tmp_path / "store",), nprocs=2)


def test_a_group_is_needed():
    with pytest.raises(bs.Error, match="init_process_group"):
        bs.torch.ColumnParallelLinear(bs.quantize(torch.ones(8, 32), "mxfp4"))
