#!/usr/bin/env bash
# Usage: sanitize.sh address|thread|fuzz BUILD PYTHON. Builds for the CPU with sanitizers in a folder
# under BUILD, and runs the tests or the fuzzers. FUZZ_SECONDS is for each fuzzer.
set -euo pipefail
kind=$1 build=$(realpath -m "$2/$1") python=$3

build_with() {
  local compiler=$1 flags=$2
  shift 2
  cmake -S . -B "$build" -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER="$compiler" \
    -DCMAKE_BUILD_TYPE=Sanitized -DCMAKE_CXX_FLAGS="-O1 -g1 -fno-sanitize-recover=all $flags" \
    -DBLOCKSCALE_CUDA=OFF -DBLOCKSCALE_EXAMPLES=OFF -DBLOCKSCALE_TESTS=ON -DCMAKE_UNITY_BUILD=ON \
    -DBLOCKSCALE_PYTHON="$([ "$kind" = address ] && echo ON || echo OFF)" \
    -DPython_EXECUTABLE="$python" -DBLOCKSCALE_PYTHON_FOLDER="$build/package/blockscale" \
    -Wno-unused-cli
  cmake --build "$build" -j "$(nproc)" --target "$@"
}

case $kind in
  address)
    build_with g++ "-fsanitize=address,undefined -D_GLIBCXX_ASSERTIONS" all
    "$build/tests/cpp/blockscale_tests" --gtest_brief=1
    (cd python && find blockscale -name '*.py' -exec cp --parents {} "$build/package" \;)
    # Python's own leaks would drown ours, which the C++ tests have just looked for.
    LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
      ASAN_OPTIONS=detect_leaks=0 BLOCKSCALE_BUILD=$build scripts/pytest.sh "$python" -r f --capture=sys \
      -o pythonpath="$build/package tests/python" -k "not owners_check" \
      tests/python/test_{random,graphs,binary_graphs,native,grouped,swizzle,tensor,pointwise,matmul_api}.py
    ;;
  thread)
    # Only LLVM's OpenMP tells the sanitizer of its barriers.
    build_with clang++-22 "-fsanitize=thread -Wno-deprecated-declarations" blockscale_tests
    OMP_TOOL_LIBRARIES=$(dirname "$(realpath "$(command -v clang++-22)")")/../lib/libarcher.so \
      TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1" OMP_NUM_THREADS=4 \
      "$build/tests/cpp/blockscale_tests" --gtest_brief=1
    ;;
  fuzz)
    # We declare the vendors' enumerations as int, which the function check would take for a fault.
    build_with clang++-22 "-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize=function" \
      fuzz_json fuzz_binary fuzz_plugin
    PYTHONPATH=python:tests/python "$python" tests/fuzz/seeds.py "$build/corpus"
    export BLOCKSCALE_HIP_RUNTIME=$build/tests/doubles/librocm_double.so OMP_NUM_THREADS=1
    export BLOCKSCALE_HIPBLASLT=$BLOCKSCALE_HIP_RUNTIME
    for name in ${FUZZERS:-json binary plugin}; do
      "$build/tests/fuzz/fuzz_$name" -max_total_time="${FUZZ_SECONDS:-600}" -use_value_profile=1 -print_funcs=0 \
        -artifact_prefix="$build/" "$build/corpus/$name"
    done
    ;;
esac
