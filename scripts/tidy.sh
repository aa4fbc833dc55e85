#!/usr/bin/env bash
# Runs clang-tidy on every C++ and CUDA source. $1 is a configured build folder.
set -euo pipefail
build=$1
tidy=(clang-tidy-22 --quiet)

# The database's sources, so that a build without CUDA leaves out what it cannot compile.
grep -oP "\"file\": \"\Q$PWD\E/\K(src|plugin|python|tests|examples|bench)/.*\.cpp" \
  "$build/compile_commands.json" | sort -u | xargs -P "$(nproc)" -n 1 "${tidy[@]}" -p "$build"
"${tidy[@]}" src/engines/cuda/absent.cpp -- -std=c++23 -Iinclude -Isrc

# clang does not take nvcc's flags, so kernels get their own.
toolkit=$(sed -n 's|^CUDAToolkit_BIN_DIR:PATH=\(/.*\)/bin$|\1|p' "$build/CMakeCache.txt")
if [ -n "$toolkit" ]; then
  find src -name '*.cu' | xargs -P "$(nproc)" -I {} "${tidy[@]}" {} -- -x cuda -std=c++20 \
    --cuda-path="$toolkit" --cuda-device-only --cuda-gpu-arch=sm_90a -nocudalib \
    -Wno-unknown-cuda-version -Iinclude -Isrc -isystem "$toolkit/include/cccl"
fi
