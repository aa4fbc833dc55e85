"""How the benchmarks measure."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._tensor import Tensor

Call = Callable[[], Any]


class Kept:
    """A call that holds on to its latest result, so that what was timed can be checked."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.result: Any = None

    def __call__(self) -> Any:
        self.result = None  # Lets the call use the same memory again.
        self.result = self.call()
        return self.result

    def poison(self) -> None:
        """Bytes of all ones are NaN in the plain types, and in scales."""
        is_quantized = isinstance(self.result, Tensor)
        for part in (self.result.data, self.result.scales) if is_quantized else (self.result,):
            part.untyped_storage().fill_(0xFF)


def _gpu_timer(calls: Sequence[Call]) -> Callable[[], float]:
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()

    def timer() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return timer


def _cpu_timer(calls: Sequence[Call]) -> Callable[[], float]:
    def timer() -> float:
        start = time.perf_counter()
        for call in calls:
            call()
        return time.perf_counter() - start

    return timer


def race(
    contenders: Mapping[str, Sequence[Call]], device: str, rounds: int = 11
) -> dict[str, float]:
    """Median seconds a call. Each contender's calls differ in their inputs, to defeat the caches.

    Contenders take turns, so that all meet the same clocks. On a GPU each turn replays a CUDA graph
    after a pause: a card that has reached its power limit would slow whichever came next.
    The results of `Kept` calls are poisoned before the first turn.
    """
    timers = {}
    for name, calls in contenders.items():
        for call in calls:
            call()
        timers[name] = _gpu_timer(calls) if device == "cuda" else _cpu_timer(calls)
        for call in calls:
            if isinstance(call, Kept):
                call.poison()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, timer in timers.items():
            times[name].append(timer() / len(contenders[name]))
            if device == "cuda":
                time.sleep(2 * times[name][-1] * len(contenders[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def read_bandwidth(device: str) -> float:
    """Bytes a second."""
    import torch

    data = torch.randn(1 << (29 if device == "cuda" else 27), device=device)
    return float(data.nbytes) / race({"sum": [data.sum] * 2}, device, rounds=5)["sum"]


def device_name(device: str) -> str:
    import torch

    if device == "cuda":
        return str(torch.cuda.get_device_name())
    return f"CPU, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"


def default_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
