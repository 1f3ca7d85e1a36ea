VERSION := $(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin
# Builds the environment. `gpu-check` builds none, and runs with this interpreter, or else with the environment's.
PYTHON ?= python$(VERSION)
GPU_PYTHON = $(if $(filter file,$(origin PYTHON)),$(firstword $(wildcard $(BIN)/python) python3),$(PYTHON))
# One test process for each core, each on one thread.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
IS_RIGHT = $(shell $(1) -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null | grep -Fx $(VERSION))

# Packages are installed without bytecode, so the first import must be free to write it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test test-more test-all lint gpu-compile gpu-check

quickstart: $(VENV)/has-base
	$(BIN)/jaxvision train

# No data set and no download.
test: $(VENV)/has-dev
	$(PYTEST)

# Tests that take long, start many processes, download from the Hugging Face hub, or read $JAXVISION_TEST_DATA.
test-more: $(VENV)/has-dev
	$(PYTEST) -m "(slow or lengthy or hub or real_data) and not thorough"

# Also every further member and case that tests/tiers.py lists.
test-all: $(VENV)/has-dev
	$(PYTEST) -m ""

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compiles for NVIDIA cards without one, on Linux. FLAGS=--help lists the choices.
gpu-compile: $(VENV)/has-dev $(VENV)/cuda/has-compiler
	PYTHONPATH=$(VENV)/cuda $(BIN)/python -m scripts.gpu_compile $(FLAGS)

# Parity, commands and speed on a card. It installs nothing. FLAGS=--rehearse runs small sizes on the CPU.
gpu-check:
	$(GPU_PYTHON) -m scripts.gpu_check $(FLAGS)

$(BIN)/python$(VERSION):
	$(if $(call IS_RIGHT,$(PYTHON)),,$(error jaxvision needs Python $(VERSION), the newest that grain and tensorflow-datasets run on, and $(PYTHON) is not that. Install it, or pass PYTHON=/path/to/python$(VERSION)))
	$(if $(wildcard $(BIN)/python),$(error $(VENV) was built with another Python than $(VERSION). Delete it, and run this again))
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python$(VERSION)
	$(BIN)/pip install --quiet --no-compile --editable ".$(if $(filter base,$*),,[$*])"
	touch $@

# In a folder of its own, since JAX complains at every start if it finds the plug-in and no card.
$(VENV)/cuda/has-compiler: $(VENV)/has-dev
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) --group cuda-compiler \
		$$($(BIN)/python -c 'import jaxlib; print(*(f"jax-cuda13-{part}=={jaxlib.__version__}" for part in ("plugin", "pjrt")))')
	touch $@
