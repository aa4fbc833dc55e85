"""What each folder may include, as docs/architecture.md lists it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LOWEST = {"blockscale", "format", "base"}
# Its own folder aside: those of ours that it may include, and the outside headers that only it may.
LAYERS = {
    "include/blockscale": ({"blockscale"}, ""),
    "src/format": ({"blockscale"}, ""),
    "src/base": (LOWEST, "omp|dlfcn|xmmintrin"),
    "src/problem": (LOWEST, ""),
    "src/graph": (LOWEST, "nlohmann|hipdnn_generated"),
    "src/match": (LOWEST | {"problem", "graph"}, ""),
    "src/engines": (LOWEST | {"problem"}, r"cu(da|blas)|hwy|\w*intrin|arm_neon|cpuid"),
    "src/runtime": (LOWEST | {"problem", "graph", "match", "engines"}, ""),
    "python": ({"blockscale"}, "nanobind"),
    "plugin": ({"blockscale"}, "engine_generated"),
    "examples": ({"blockscale"}, ""),
    "bench": ({"blockscale"}, r"omp|\w*intrin"),
}
OURS = {Path(layer).name for layer in LAYERS}
OUTSIDE = "|".join(filter(None, (pattern for _, pattern in LAYERS.values())))


def includes_of(file):
    return re.findall(r'^#\s*include\s*[<"](.*)[>"]', file.read_text(), re.MULTILINE)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_includes_only_what_it_may(layer):
    allowed, outside = LAYERS[layer]
    files = [
        each for each in (ROOT / layer).rglob("*") if each.suffix in (".cpp", ".hpp", ".cu", ".cuh")
    ]
    assert files
    for file in files:
        for name in includes_of(file):
            folder = name.partition("/")[0]
            assert folder != "..", (file, name)
            assert folder not in OURS or folder in allowed | {Path(layer).name}, (file, name)
            assert not re.match(OUTSIDE, name) or (outside and re.match(outside, name)), (
                file,
                name,
            )


def test_every_folder_of_the_library_is_a_layer():
    assert {
        f"src/{each.name}" for each in (ROOT / "src").iterdir() if each.is_dir()
    } <= LAYERS.keys()


def test_the_runtime_sees_no_vendor_header_through_an_engine():
    seen, waiting = (
        set(),
        [name for file in (ROOT / "src/runtime").iterdir() for name in includes_of(file)],
    )
    while waiting:
        if (name := waiting.pop()) not in seen and (ROOT / "src" / name).is_file():
            waiting += includes_of(ROOT / "src" / name)
        seen.add(name)
    assert not [name for name in seen if re.match(OUTSIDE, name)]
