PYTHON ?= python3
RESULTS ?= results
# More for pip to install, such as a particular torch: make demo WITH=torch==2.13.0
WITH ?=

BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py CMakeLists.txt $(shell find csrc -type f)
SANITIZED := build/sanitized
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all

.PHONY: demo test test-native test-interpreted test-compile test-sanitized test-neuralforecast
.PHONY: test-sanitized-gpu test-sktime test-compile-oldest
.PHONY: docs lint bench bench-wide gpu-check

demo: .venv/installed
	$(BIN)/lagkernels demo

# Two processes side by side, so idle OpenMP threads must sleep rather than spin.
test: .venv/installed
	OMP_WAIT_POLICY=passive $(MAKE) -j2 --output-sync --keep-going test-native test-interpreted

test-native: .venv/installed
	$(BIN)/pytest -q --ignore python_tests/compile

test-interpreted: .venv/installed
	TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q --ignore python_tests/compile

# Compiles the GPU kernels, and needs no GPU. With TRITON=3.6, that release compiles its share.
# EXHAUSTIVE=1 compiles every case in every dtype, which takes three times as long.
test-compile: DESELECTED = $(strip $(if $(EXHAUSTIVE),,exhaustive) $(if $(TRITON),cuda_source))
test-compile: .venv/installed $(if $(TRITON),.venv/triton-$(TRITON))
	$(if $(TRITON),PYTHONPATH="$(CURDIR)/.venv/triton-$(TRITON)") \
	$(BIN)/pytest -q python_tests/compile \
	  $(if $(DESELECTED),-m "not $(subst $() , and not ,$(DESELECTED))")

test-compile-oldest:
	$(MAKE) test-compile TRITON=3.6

.venv/triton-%: | .venv/installed
	$(BIN)/pip install --no-deps --target $@ "triton==$*.*"

# A copy of the package gets a module built with AddressSanitizer and UBSan. Python itself was not,
# so their runtime is preloaded, and what Python never frees is not reported. Needs GCC.
# It has the widest instruction set that this processor supports, or with EXHAUSTIVE=1 all of them.
test-sanitized: export PATH := $(abspath $(BIN)):$(PATH)
test-sanitized: .venv/installed
	cmake -GNinja -S . -B $(SANITIZED) -DCMAKE_BUILD_TYPE=Debug \
	  -DCMAKE_CXX_FLAGS_DEBUG="-O1 -g1 -Wno-maybe-uninitialized $(SANITIZERS)" \
	  -DONLY_INSTRUCTION_SET=$(if $(EXHAUSTIVE),,$$(python -c "from lagkernels import _native; \
	    print(_native.get_instruction_sets()[0])")) \
	  -DPython_EXECUTABLE="$(abspath $(BIN))/python" -Dpybind11_DIR="$$(pybind11-config --cmakedir)"
	cmake --build $(SANITIZED)
	rm -rf $(SANITIZED)/lagkernels $(SANITIZED)/python_tests
	cp -r lagkernels python_tests $(SANITIZED)
	cp $(SANITIZED)/_native*.so $(SANITIZED)/lagkernels
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 OMP_WAIT_POLICY=passive \
	  $(BIN)/pytest -q --capture=sys $(SANITIZED)/python_tests/sanitized.py

# The lag op's CUDA source on host threads, under AddressSanitizer and UBSan, then ThreadSanitizer.
test-sanitized-gpu: export TRITON_INTERPRET = 1
test-sanitized-gpu: export CUDA_VISIBLE_DEVICES =
test-sanitized-gpu: export OMP_NUM_THREADS = 1
test-sanitized-gpu: .venv/installed
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 LAGKERNELS_SANITIZE=address,undefined \
	  $(BIN)/pytest -q --capture=sys python_tests/sanitized_gpu.py
	LD_PRELOAD="$$($(CXX) -print-file-name=libtsan.so)" TSAN_OPTIONS=halt_on_error=1 \
	  LAGKERNELS_SANITIZE=thread $(BIN)/pytest -q --capture=sys python_tests/sanitized_gpu.py

# Adds the extras' requirements to .venv, without building the package again.
.venv/installed-extras: .venv/installed
	$(BIN)/pip install $(WITH) $$($(BIN)/python -c "import tomllib; \
	  extras = tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']; \
	  print(*extras['neuralforecast'], *extras['sktime'])")
	touch $@

test-neuralforecast test-sktime: test-%: .venv/installed-extras
	$(BIN)/python -c "import lagkernels.integrations.$*"
	$(BIN)/pytest -q -k $* python_tests/integrations python_tests/project/test_docs.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(filter csrc/%,$(BUILD_INPUTS))
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/python docs/generate_api.py > docs/api.md

bench: .venv/installed
	mkdir -p "$(RESULTS)"
	$(BIN)/pytest -q benchmarks --benchmark-quiet --benchmark-json "$(RESULTS)/benchmarks.json"
	$(BIN)/python benchmarks/report.py "$(RESULTS)/benchmarks.json" --chart "$(RESULTS)/speedup.png"

# On a CPU: random shapes, whole jobs, and the commands.
bench-wide: .venv/installed
	mkdir -p "$(RESULTS)"
	$(BIN)/python -m benchmarks.scripts.sweep --json "$(RESULTS)/sweep.json"
	$(BIN)/python -m benchmarks.scripts.jobs
	$(BIN)/python -m benchmarks.scripts.commands

# Installs nothing, so that it works on a machine with no network. REHEARSE=1 needs no GPU.
gpu-check:
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PYTHON) benchmarks/gpu_check.py "$(RESULTS)" $(if $(REHEARSE),--rehearse)

.venv/installed: $(BUILD_INPUTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install $(WITH) --editable ".[dev]"
	touch $@
