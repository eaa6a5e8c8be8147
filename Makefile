# Every target sets up what it needs in $(VENV), with or without a GPU.
PYTHON ?= python3
VENV ?= .venv

# CUDA 13 needs driver 580 or later. Without a GPU, the tests still run NVRTC and XLA's GPU compiler.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| grep -Eo -m1 '^[0-9]+')
ifeq ($(DRIVER),)
PACKAGES := --editable . --group nvrtc --group xla-gpu
export JAX_PLATFORMS = cpu
export JAX_SKIP_CUDA_CONSTRAINTS_CHECK = 1
# The tests' arrays are tiny, so XLA would spend most of the time optimizing their machine code.
# Every core is busy, so dividing a compilation among threads only adds work.
QUICK_COMPILER := --xla_backend_optimization_level=0 \
	--xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE --xla_cpu_parallel_codegen_split_count=1 \
	--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters
else ifeq ($(shell [ $(DRIVER) -ge 580 ] && echo new),new)
PACKAGES := --editable '.[cuda13]'
else
PACKAGES := --editable '.[cuda12]'
UNPINNED := -e '^cuda-bindings='
endif

# Tests start many Python processes, and each would compile JAX's source again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
STRICT_TESTS := $(filter-out tests/test_docs.py,$(wildcard tests/test_*.py)) \
	tests/fusion tests/statistics tests/float8/test_values.py tests/quantized/test_arrays.py
CUDA_SOURCES = $(shell find cuda examples tests -name '*.h' -o -name '*.cc' -o -name '*.cu')

PYTEST := XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m pytest -n auto --maxprocesses 16

.PHONY: example test test-all test-strict test-meshes lint benchmark sanitize pins

example: $(VENV)/installed
	$(BIN)/python examples/digits.py

test: $(VENV)/installed
	XLA_FLAGS="$(QUICK_COMPILER)" $(PYTEST) --sample $(ARGS)

test-all: $(VENV)/installed
	$(PYTEST) $(ARGS)

# The public functions and `fuse` once more, as for a user who has made promotion strict.
test-strict: $(VENV)/installed
	XLA_FLAGS="$(QUICK_COMPILER)" $(PYTEST) -p tests.strictness --sample --thin $(STRICT_TESTS) $(ARGS)

# Whole sharded steps, compiled for eight H100s and run on eight CPU devices.
test-meshes: $(VENV)/installed
	XLA_FLAGS="$(QUICK_COMPILER)" $(PYTEST) tests/benchmarks/test_meshes.py $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES)

benchmark: $(VENV)/installed
	$(BIN)/python -m benchmarks $(ARGS)

# Needs a GPU, and compute-sanitizer from the CUDA toolkit. That crashes in XLA's CUDA graphs, and
# when it follows child processes.
sanitize: export XLA_FLAGS = --xla_gpu_enable_command_buffer=
sanitize: export XLA_PYTHON_CLIENT_ALLOCATOR = platform
sanitize: $(VENV)/installed
	for tool in memcheck racecheck synccheck; do \
		compute-sanitizer --tool $$tool --error-exitcode 1 --target-processes application-only \
			--kernel-name kernel_substring=jax_cutlass --report-api-errors no \
			$(BIN)/python -m pytest -q tests/kernels/test_families.py || exit; \
	done

# Moves every pin to the newest release that pyproject.toml allows.
pins: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-header \
		--no-annotate --output-file pins.txt pyproject.toml --extra cuda13 --group dev --group pinned

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(shell grep '^uv=' pins.txt)

# The build has a jaxlib of its own.
$(VENV)/installed: pyproject.toml pins.txt $(wildcard build/*.* cuda/ffi/*) | $(BIN)/uv
	grep -v -e '^uv=' $(UNPINNED) pins.txt >$(VENV)/pins.txt
	grep -v '^jaxlib=' pins.txt >$(VENV)/build-pins.txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --reinstall-package jax-cutlass \
		--constraints $(VENV)/pins.txt --build-constraints $(VENV)/build-pins.txt \
		$(PACKAGES) --group dev
	touch $@
