# Each target sets up whatever it needs. The environment is .venv, and the build is in build/.
PYTHON := .venv/bin/python
CPP_FILES = $(wildcard src/*/*.cpp src/*/*.h tests/cpp/*.cpp tests/cpp/*.h)
CMAKE_OPTIONS = -S . -G Ninja -DCMAKE_BUILD_TYPE=Release -DPLIANT_DEVELOP=ON \
	-DPython_EXECUTABLE=$(CURDIR)/$(PYTHON)

.PHONY: demo test test-all bench lint format build clean

demo: build
	$(PYTHON) examples/demo.py

test: build
	PLIANT_CACHE_DIR= build/pliant_tests --gtest_brief=1
	$(PYTHON) -m pytest -q

# As `test`, with the whole of torch's op tables and 10,000 random programs.
test-all: export PLIANT_TEST_ALL = 1
test-all: test

bench: build
	.venv/bin/uv pip install --quiet --python $(PYTHON) --group bench
	$(PYTHON) benchmarks/run.py --plot build/speed.svg
	$(PYTHON) benchmarks/families.py
	$(PYTHON) benchmarks/ops.py
	$(PYTHON) benchmarks/scaling.py
	$(PYTHON) -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/collectives.py

# From version 22 on, clang-tidy passes over torch's headers. It needs them precompiled by its own clang.
lint: .venv/ready
	clang-format-19 --dry-run --Werror $(CPP_FILES)
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	CC=clang-22 CXX=clang++-22 cmake -B build/lint $(CMAKE_OPTIONS)
	ninja -C build/lint $(foreach layer,runtime python,CMakeFiles/pliant_$(layer).dir/cmake_pch.hxx.pch)
	run-clang-tidy-22 -quiet -p build/lint '/(src|tests)/.*\.cpp$$'

format: .venv/ready
	clang-format-19 -i $(CPP_FILES)
	$(PYTHON) -m ruff check --fix-only
	$(PYTHON) -m ruff format

# Python imports the package from the source tree, where a link leads to the built extension.
build: .venv/ready
	@echo "== Building pliant"
	test -f build/build.ninja || CC=clang-19 CXX=clang++-19 cmake -B build $(CMAKE_OPTIONS)
	cmake --build build --parallel $$(nproc)
	ln -sfr build/_C.*.so python/pliant/

.venv/ready: pyproject.toml scripts/setup
	scripts/setup
	touch $@

clean:
	rm -rf build python/pliant/_C.*.so
