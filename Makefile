# Needs only Python 3.11 or newer. Everything is installed into $(VENV).

VENV ?= .venv
# Add mlx and cuda to test the other engines too: make test EXTRAS=dev,mlx,cuda
EXTRAS ?= dev
# Each process takes a run of neighbouring tests, which share clusters and kernels, and then helps the other.
PYTEST_ARGS ?= --numprocesses 2 --dist worksteal
# Narrows test-all. To run only what `make test` leaves out: make test-all MARKERS=exhaustive
MARKERS ?=
# Such as: make gpu-check GPU_CHECK_ARGS='--device CUDA:1 --parts q4_k_m'
GPU_CHECK_ARGS ?=
PROMPT ?= Explain in three sentences why the sky is blue.

IS_RECENT := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
PYTHON ?= $(or $(shell for name in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$name $(IS_RECENT) >/dev/null 2>&1 && echo $$name && break; done),python3)
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable

.PHONY: demo test test-all lint gpu-check

demo: $(VENV)/.installed
	$(BIN)/shardctl run "$(PROMPT)" --workers 2 --max-tokens 128

test: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/python -m pytest -m "not exhaustive" $(PYTEST_ARGS)

test-all: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/python -m pytest -m "$(MARKERS)" $(PYTEST_ARGS)

lint: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: gpu-bundle
	$(PYTHON) -m benchmarks.gpu $(GPU_CHECK_ARGS)

# The only step that needs a network. It has no prerequisite, so that a copy of the folder serves where there is none.
gpu-bundle:
	$(MAKE) $(VENV)/.installed
	$(BIN)/python -m benchmarks.gpu --prepare --complete

$(VENV)/.created:
	@$(PYTHON) $(IS_RECENT) 2>/dev/null || { \
		echo "shardctl needs Python 3.11 or newer, but $(PYTHON) is $$($(PYTHON) --version 2>/dev/null || echo missing)." \
			"Install a newer one, or name it: make PYTHON=/path/to/python3.11" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml constraints.txt
	$(INSTALL) .
	@touch $@

$(VENV)/.installed-$(EXTRAS): $(VENV)/.created pyproject.toml constraints.txt
	$(INSTALL) '.[$(EXTRAS)]'
	@touch $@ $(VENV)/.installed
