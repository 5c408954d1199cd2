# Each target sets up whatever it needs. The environment is .venv, and the build is in build/.
# `make test WITH=python3.13` uses that interpreter, in .venv-python3.13 and build-python3.13/.
# `TORCH=2.11.0` installs that torch in place of the pin, and adds -torch2.11.0 to both names.
SUFFIX := $(if $(WITH),-$(notdir $(WITH)))$(if $(TORCH),-torch$(TORCH))
VENV := .venv$(SUFFIX)
BUILD := build$(SUFFIX)
PYTHON := $(VENV)/bin/python
CPP_FILES = $(shell find src include tests examples -name '*.cpp' -o -name '*.h')
CLANG = CC=clang-19 CXX=clang++-19
SIMULATED = PLIANT_CUDA=1 _PLIANT_TEST_DRIVER=$(CURDIR)/$(BUILD)/libpliant_simulator.so
CMAKE_OPTIONS = -S . -G Ninja -DCMAKE_BUILD_TYPE=Release -DPLIANT_DEVELOP=ON \
	-DPython_EXECUTABLE=$(CURDIR)/$(PYTHON)

.PHONY: demo demo-cpp test test-all test-gpu gpu-bundle test-packages sanitize fuzz bench wheel lint format build clean

demo: build
	$(PYTHON) examples/demo.py

# `MODEL=minilm` serves the real all-MiniLM-L6-v2 in place of the demo's encoder.
MODEL = demo
demo-cpp: build
	cmake --install $(BUILD) --component cpp --prefix $(BUILD)/installed
	$(CLANG) cmake -S examples/cpp -B $(BUILD)/demo-cpp -G Ninja -DCMAKE_PREFIX_PATH=$(CURDIR)/$(BUILD)/installed
	cmake --build $(BUILD)/demo-cpp
	$(BUILD)/demo-cpp/ranker
	$(PYTHON) examples/save.py $(MODEL) $(BUILD)/demo-cpp
	$(BUILD)/demo-cpp/serve $(BUILD)/demo-cpp/encoder.pliant $(BUILD)/demo-cpp/answers.pt

test test-all sanitize fuzz: export PLIANT_CACHE_DIR =
test: build
	$(PYTHON) scripts/check_layers.py --build $(BUILD)
	$(BUILD)/pliant_tests --gtest_brief=1
	$(BUILD)/pliant_api_tests --gtest_brief=1 --gtest_filter='-Gpu.*'
	$(PYTHON) -m pytest -q
	$(SIMULATED) $(BUILD)/pliant_api_tests --gtest_brief=1 --gtest_filter='Gpu.*'
	$(SIMULATED) $(PYTHON) -m pytest -q tests/backend/cuda

# As `test`, with the whole of torch's op tables and 10,000 random programs.
test-all: export PLIANT_TEST_ALL = 1
test-all: test

test-gpu: build
	scripts/test-gpu $(PYTHON)

# For a machine with a GPU and no network. Give it that machine's versions with WITH and TORCH.
gpu-bundle: build
	scripts/bundle-gpu-tests $(VENV) $(BUILD) dist/pliant-gpu.tar.xz

test-packages: wheel
	scripts/test-packages $(PYTHON)

SANITIZED = $(CLANG) cmake -B $(BUILD)/sanitize $(CMAKE_OPTIONS) -DPLIANT_SANITIZE=ON -DPLIANT_PYTHON=OFF
sanitize: $(VENV)/ready
	$(SANITIZED)
	cmake --build $(BUILD)/sanitize --parallel $$(nproc)
	$(BUILD)/sanitize/pliant_tests --gtest_brief=1
	$(BUILD)/sanitize/pliant_api_tests --gtest_brief=1 --gtest_filter='-Gpu.*'

# The loader of saved models. What it has found so far stays in the corpus.
FUZZ_SECONDS = 300
fuzz: $(VENV)/ready
	$(SANITIZED)
	cmake --build $(BUILD)/sanitize --parallel $$(nproc) --target pliant_fuzzer
	mkdir -p $(BUILD)/sanitize/corpus
	cd $(BUILD)/sanitize && ./pliant_fuzzer corpus -max_total_time=$(FUZZ_SECONDS) -max_len=65536 -timeout=10 \
		-malloc_limit_mb=64

bench: build
	$(VENV)/bin/uv pip install --quiet --python $(PYTHON) --group bench
	$(VENV)/bin/uv pip install --quiet --python $(PYTHON) --no-deps openvino  # which leaves out its telemetry
	$(PYTHON) benchmarks/run.py --plot $(BUILD)/speed.svg
	$(PYTHON) benchmarks/families.py
	$(PYTHON) benchmarks/scaling.py
	$(PYTHON) benchmarks/first_call.py
	$(PYTHON) benchmarks/serving.py
	$(PYTHON) -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/collectives.py
	$(PYTHON) benchmarks/ops.py

# `RELEASES=3.12` builds only that one.
wheel: $(VENV)/ready
	scripts/build-wheels $(VENV) $(BUILD)/wheel $(RELEASES)

# From version 22 on, clang-tidy passes over torch's headers. It needs them precompiled by its own clang.
lint: $(VENV)/ready
	$(PYTHON) scripts/check_layers.py
	clang-format-19 --dry-run --Werror $(CPP_FILES)
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	CC=clang-22 CXX=clang++-22 cmake -B $(BUILD)/lint $(CMAKE_OPTIONS)
	ninja -C $(BUILD)/lint $(foreach layer,core runtime python tests simulator,CMakeFiles/pliant_$(layer).dir/cmake_pch.hxx.pch)
	run-clang-tidy-22 -quiet -p $(BUILD)/lint '/(src|tests|examples)/.*\.cpp$$'

format: $(VENV)/ready
	clang-format-19 -i $(CPP_FILES)
	$(PYTHON) -m ruff check --fix-only
	$(PYTHON) -m ruff format

# Python imports the package from the source tree, where links lead to what was built.
build: $(VENV)/ready
	@echo "== Building pliant"
	test -f $(BUILD)/build.ninja || $(CLANG) cmake -B $(BUILD) $(CMAKE_OPTIONS)
	cmake --build $(BUILD) --parallel $$(nproc)
	ln -sfr $(BUILD)/_C.*.so python/pliant/

$(VENV)/ready: pyproject.toml scripts/setup
	TORCH=$(TORCH) scripts/setup $(VENV) $(WITH)
	touch $@

clean:
	rm -rf build build-* dist python/pliant/_C.*.so python/pliant/torch_version.txt
