PYTHON ?= python3
MINIMUM_PYTHON ?= python3.12
JOBS ?= 2
BIN := .venv/bin
MINIMUM_BIN := .venv-minimum/bin

.PHONY: demo test test-minimum lint sanitize

# Inductor's disk cache does not notice an edited fake, so each run gets an empty one.
define run_tests
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && \
	TORCHINDUCTOR_CACHE_DIR=$$cache TORCHINDUCTOR_COMPILE_THREADS=1 OMP_NUM_THREADS=1 \
	$(1)/python -m pytest -n $(JOBS) --dist loadfile $(ARGS)
endef

demo: .venv/has-models
	$(BIN)/hotloop generate --temperature 0 --max-tokens 64 "Once upon a time, in a small harbour town,"

test: .venv/has-dev
	$(call run_tests,$(BIN))

# The same tests on the oldest supported Python and libraries.
test-minimum: .venv-minimum/has-dev
	$(call run_tests,$(MINIMUM_BIN))

# Needs a GPU and the CUDA toolkit. Without the allocator's cache, each tensor has its own bounds.
sanitize: .venv/has-dev
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
	$(BIN)/python -m pytest compile_tests/test_kernels.py

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

.venv/has-models: EXTRAS = models
.venv/has-dev: EXTRAS = models,dev
.venv/has-models .venv/has-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[$(EXTRAS)]"
	touch $@

.venv-minimum/has-dev: pyproject.toml constraints-minimum.txt | $(MINIMUM_BIN)/pip
	$(MINIMUM_BIN)/pip install --constraint constraints-minimum.txt -e ".[models,dev]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# pyenv would otherwise offer only the version in .python-version.
$(MINIMUM_BIN)/pip:
	PYENV_VERSION=3.12 $(MINIMUM_PYTHON) -m venv .venv-minimum
