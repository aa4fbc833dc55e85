#!/usr/bin/env bash
# Usage: install.sh BUILD PYTHON CUDA. Installs the library both ways, and runs the main job from
# outside the checkout.
set -euo pipefail
build=$1 python=$2 cuda=$3
checkout=$PWD
scratch=$(mktemp -d)
# Beside the first build, so that ccache sees the same relative paths.
pip_build=$(mktemp -d "$build-pip.XXXXXX")
trap 'rm -rf "$scratch" "$pip_build"' EXIT
cd "$scratch"

cmake --install "$build" --prefix prefix >/dev/null
# Other tests still need the build folder, so it cannot be removed to show that nothing uses it.
find prefix -name '*.so' -exec readelf -d {} + >prefix/library_paths
if grep -rIF -e "$checkout" -e "$build" prefix; then
  echo "The installed files above refer to the checkout or its build." >&2
  exit 1
fi
cp -r "$checkout/examples" user
cmake -S user -B user/build -G Ninja -DCMAKE_PREFIX_PATH="$scratch/prefix" >/dev/null
cmake --build user/build >/dev/null
user/build/mx_matmul

"$python" -m venv environment
# CMake's default compiler, which pip would call by another name.
CXX=${CXX:-c++} environment/bin/pip install --quiet --no-compile -C build-dir="$pip_build" \
  -C cmake.define.BLOCKSCALE_CUDA="$cuda" "$checkout"
rm -rf "$pip_build"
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
