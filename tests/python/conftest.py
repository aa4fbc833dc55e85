import dataclasses
import os
import zlib
from pathlib import Path

import numpy as np
import pytest

import blockscale as bs
from blockscale import _matmul_plan, _quantize, _shortcuts, _tensor

try:
    import torch
except ImportError:
    torch = None

CPU_FLAGS = {
    "amx": "amx_bf16",
    "avx512_bf16": "avx512_bf16",
    "avx512_vnni": "avx512_vnni",
    "avx512": "avx512bw",
    "avx2": "avx2",
    "portable": "",
}
# The tests' problems are small, so the routes for large ones are asked for by name.
CUDA_ROUTES = [
    f"cuda-{name}" for name in ("fold", "fused", "direct", "tiled", "widened", "unaligned")
]
CUDA_TARGETS = ["cuda", *CUDA_ROUTES, "reference-cuda"]
TARGETS = ["reference", *(f"cpu-{isa}" for isa in CPU_FLAGS), *CUDA_TARGETS]


@dataclasses.dataclass
class Target:
    """An engine on a device."""

    engine: str
    device: str

    def put(self, array):
        """A NumPy array as the device's kind, with the same strides."""
        if self.device == "cpu":
            return array
        raw = torch.from_numpy(array.view(f"i{array.itemsize}").copy("K"))
        return raw.view(getattr(torch, array.dtype.name)).to(self.device)

    def e(self, dtype):
        """The e of rule 1 for MX operands, where that is FP8 tensor cores'."""
        has_few_bits = np.dtype(dtype).name == "bfloat16" or np.dtype(dtype).itemsize == 1
        return 2.0**-5 if self.engine == "cuda" and has_few_bits else None

    def poisoned(self, shape, dtype):
        size = np.dtype(dtype).itemsize
        return self.put(np.full(shape, -1, f"i{size}").view(dtype))

    def quantize(self, x, form, **options):
        return bs.quantize(self.put(x), form, engine=self.engine, **options)

    def wrap(self, data, scales, form, **options):
        return bs.Tensor(self.put(data), self.put(scales), form, **options)

    def matmul(self, a, b, **options):
        return bs.matmul(a, b, engine=self.engine, **options)

    def linear(self, x, w, **options):
        return bs.linear(x, w, engine=self.engine, **options)


def require_gpu():
    if bs.cuda_device_count() == 0 or torch is None or not torch.cuda.is_available():
        pytest.skip("needs a GPU and PyTorch")


def forget_plans():
    for cache in (_matmul_plan.plan_matmul, _quantize._plan, _tensor._dequantize_plan):
        cache.cache_clear()
    _shortcuts.clear()


def make_target(name, monkeypatch):
    engine, _, variant = name.partition("-")
    if "cuda" in name:
        require_gpu()
        if engine == "cuda" and variant:
            monkeypatch.setenv("BLOCKSCALE_CUDA_ROUTE", variant)
    elif variant:
        if CPU_FLAGS[variant] not in Path("/proc/cpuinfo").read_text():
            pytest.skip(f"the processor lacks {variant}")
        monkeypatch.setenv("BLOCKSCALE_CPU_ISA", variant)
    # Instruction set and route are chosen when a plan is built.
    forget_plans()
    yield Target(engine, "cuda" if "cuda" in name else "cpu")
    forget_plans()


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Every engine, on every instruction set and route."""
    yield from make_target(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "cuda"])
def tuned(request, monkeypatch):
    """The default engine of each device."""
    yield from make_target(request.param, monkeypatch)


@pytest.fixture(params=["cpu", *CUDA_ROUTES, "cuda-fused_portable"])
def route(request, monkeypatch):
    """The default engine of each device, with each of the GPU's matmul routes tried first."""
    yield from make_target(request.param, monkeypatch)


@pytest.fixture
def gpu(monkeypatch):
    yield from make_target("cuda", monkeypatch)


@pytest.fixture
def prefer_route(monkeypatch):
    """A function that names the GPU route to try first."""

    def prefer(name):
        monkeypatch.setenv("BLOCKSCALE_CUDA_ROUTE", name)
        forget_plans()

    yield prefer
    forget_plans()


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def conformance():
    """Optional outside data: graphs.json and quantize_vectors.npz."""
    beside_checkout = Path(__file__).resolve().parents[3] / "shared" / "conformance"
    folder = Path(os.environ.get("BLOCKSCALE_CONFORMANCE", beside_checkout))
    if not folder.is_dir():
        pytest.skip("BLOCKSCALE_CONFORMANCE names no folder of outside test data")
    return folder
