#!/usr/bin/env bash
# Installs the library both ways, and runs the main job from outside the checkout. $1 is a Python.
set -euo pipefail
python=$1
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# CMake, and with that a build that has no CUDA.
cmake -S "$checkout" -B library -G Ninja -DBLOCKSCALE_CUDA=OFF -DBLOCKSCALE_EXAMPLES=OFF >/dev/null
cmake --build library -j "$(nproc)" >/dev/null
cmake --install library --prefix prefix >/dev/null
rm -r library
cp -r "$checkout/examples" user
cmake -S user -B user/build -G Ninja -DCMAKE_PREFIX_PATH="$scratch/prefix" >/dev/null
cmake --build user/build >/dev/null
user/build/mx_matmul

"$python" -m venv environment
# Compiling the GPU's kernels again takes most of a full build.
if [ -n "${BLOCKSCALE_SLOW_TESTS:-}" ]; then cuda=AUTO; else cuda=OFF; fi
environment/bin/pip install --quiet -C cmake.define.BLOCKSCALE_CUDA=$cuda "$checkout"
environment/bin/python -I - <<'PYTHON'
import numpy as np
import blockscale as bs

x = np.random.default_rng(0).standard_normal((64, 256), np.float32)
q = bs.quantize(x, "mxfp4")
np.testing.assert_allclose(bs.linear(x, q), x @ q.dequantize().T, atol=1e-3)
print("pip install works:", q)
bs.save("plain.safetensors", {"layer.weight": x})
PYTHON
environment/bin/blockscale quantize plain.safetensors small.safetensors --quiet

# The same package beside PyTorch.
PYTHONPATH=$(echo environment/lib/python*/site-packages) "$python" - <<'PYTHON'
import torch
import blockscale as bs

assert "environment" in bs.__file__
layer, x = bs.torch.Linear(bs.load("small.safetensors")["layer.weight"]), torch.randn(4, 256)
weights = torch.as_tensor(layer.weight.dequantize())
torch.testing.assert_close(layer(x), x @ weights.T, atol=1e-3, rtol=0)
PYTHON
