PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# One test process for each core, each on one thread.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: quickstart test test-more test-without-torch lint

quickstart: $(VENV)/has-base
	$(BIN)/jaxvision train

# No data set and no download.
test: $(VENV)/has-dev
	$(PYTEST)

# Tests that start many processes, download from the Hugging Face hub, or read $JAXVISION_TEST_DATA.
test-more: $(VENV)/has-dev
	$(PYTEST) -m "slow or hub or real_data"

# For an environment of its own: make test-without-torch PYTHON=python3.12 VENV=.venv-newest
test-without-torch: $(VENV)/has-test
	$(PYTEST) tests

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	touch $@
