# Each target installs what it lacks. CUDA is built if nvcc is found; CUDA=OFF leaves it out.
PYTHON ?= python3
CUDA ?= AUTO
BUILD ?= build
VENV ?= .venv
JOBS ?= $(shell nproc)

# `make test` builds the same sources again through pip. In depend mode ccache judges a file by the
# headers that it read, where its default would see only one of nvcc's passes.
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
export CMAKE_CUDA_COMPILER_LAUNCHER ?= $(CMAKE_CXX_COMPILER_LAUNCHER)
export CCACHE_DEPEND = true
export CCACHE_BASEDIR = $(CURDIR)

CONFIGURE = cmake -S . -B $(BUILD) -G Ninja -DBLOCKSCALE_CUDA=$(CUDA) --log-level=WARNING
SOURCES = $(shell find include src plugin python tests examples bench -regex '.*\.\(cpp\|hpp\|cu\|cuh\)')

.PHONY: run verify-native test test-arm test-address test-thread fuzz lint format bench clean
.PHONY: tools configure-all build-all lint-tools clang

run: tools
	$(CONFIGURE)
	cmake --build $(BUILD) -j $(JOBS) --target mx_matmul blockscale_hipdnn_plugin
	$(BUILD)/examples/mx_matmul

verify-native: tools
	$(CONFIGURE)
	cmake --build $(BUILD) -j $(JOBS) --target verify_native
	$(BUILD)/examples/verify_native

test: build-all
	$(BUILD)/tests/cpp/blockscale_tests --gtest_brief=1
	tests/install.sh $(abspath $(BUILD)) $(abspath $(VENV))/bin/python $(CUDA)
	BLOCKSCALE_BUILD=$(BUILD) scripts/pytest.sh $(VENV)/bin/python

# Only the headers of Highway and FlatBuffers are used, so the host's packages serve.
test-arm: tools
	@scripts/require.sh g++-aarch64-linux-gnu qemu-user googletest
	cmake -S . -B $(BUILD)/arm -G Ninja --toolchain cmake/aarch64.cmake --log-level=WARNING \
	  -DBLOCKSCALE_CUDA=OFF -DBLOCKSCALE_TESTS=ON -DBLOCKSCALE_EXAMPLES=OFF -DCMAKE_UNITY_BUILD=ON \
	  -Dhwy_DIR=/usr/lib/$$(g++ -print-multiarch)/cmake/hwy \
	  -DFlatBuffers_DIR=/usr/lib/$$(g++ -print-multiarch)/cmake/flatbuffers \
	  -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=/usr/src/googletest
	cmake --build $(BUILD)/arm -j $(JOBS) --target blockscale_tests
	qemu-aarch64 -L /usr/aarch64-linux-gnu $(BUILD)/arm/tests/cpp/blockscale_tests --gtest_brief=1

test-address: configure-all
	scripts/sanitize.sh address $(BUILD) $(abspath $(VENV))/bin/python

test-thread: configure-all clang
	scripts/sanitize.sh thread $(BUILD) $(abspath $(VENV))/bin/python

fuzz: build-all clang
	scripts/sanitize.sh fuzz $(BUILD) $(abspath $(VENV))/bin/python

lint: configure-all lint-tools
	clang-format-22 --dry-run --Werror $(SOURCES)
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	cmake --build $(BUILD) --target blockscale_schemas
	scripts/tidy.sh $(BUILD)

format: $(VENV)/installed lint-tools
	clang-format-22 -i $(SOURCES)
	$(VENV)/bin/ruff format

bench: build-all
	cmake --build $(BUILD) --target cpu_limits
	PYTHONPATH=python $(VENV)/bin/python bench/matmul.py --cpu-limits $(BUILD)/bench/cpu_limits
	PYTHONPATH=python $(VENV)/bin/python bench/quantize.py
	PYTHONPATH=python $(VENV)/bin/python bench/cpu.py
	PYTHONPATH=python $(VENV)/bin/python bench/width.py
	PYTHONPATH=python $(VENV)/bin/python bench/fusion.py
	if nvidia-smi >/dev/null 2>&1; then PYTHONPATH=python $(VENV)/bin/python bench/serving.py; fi
	if nvidia-smi >/dev/null 2>&1; then PYTHONPATH=python $(VENV)/bin/python bench/model.py; fi

clean:
	rm -rf $(BUILD) python/blockscale/*.so

tools:
	@scripts/require.sh g++ cmake ninja-build ccache libhwy-dev nlohmann-json3-dev \
	  libflatbuffers-dev flatbuffers-compiler

lint-tools:
	@scripts/require.sh clang-format-22 clang-tidy-22 libomp-22-dev

clang:
	@scripts/require.sh clang-22 libclang-rt-22-dev libomp-22-dev

$(VENV)/installed: requirements-dev.txt
	@scripts/require.sh python3-dev python3-venv
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --no-compile -r $<
	touch $@

configure-all: tools $(VENV)/installed
	@scripts/require.sh libgtest-dev
	$(CONFIGURE) -DBLOCKSCALE_TESTS=ON -DBLOCKSCALE_PYTHON=ON \
	  -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python

build-all: configure-all
	cmake --build $(BUILD) -j $(JOBS)
