PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH := .venv-bench
LOWEST := .venv-lowest
TIME := $(BENCH)/bin/python -m benchmarks
# The tests start hundreds of processes. None should compile tnd anew, or let idle BLAS threads spin.
PYTEST_SETTINGS := PYTHONDONTWRITEBYTECODE= OPENBLAS_NUM_THREADS=1
# Each process gets a run of neighbouring tests, which share compiled functions and clusters.
ON_ALL_CORES := --numprocesses=logical --maxprocesses=4 --dist=worksteal

.PHONY: demo test test-lowest lint reference bench bench-large

demo: $(VENV)/installed-netcdf
	$(BIN)/tnd run pipelines/quickstart.yaml --overwrite

test: $(VENV)/installed-test
	$(PYTEST_SETTINGS) $(BIN)/python -m pytest $(ON_ALL_CORES)

# The same tests, with each dependency at its lower bound.
test-lowest:
	$(MAKE) test VENV=$(LOWEST)

lint: $(VENV)/installed-lint $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/installed-test
	$(BIN)/python docs/make_reference.py

# All but the large inputs. The figures of quality need the public data sets.
bench: $(BENCH)/installed
	$(TIME).decompositions
	$(TIME).passes
	$(if $(TND_TEST_DATA),$(TIME).missing_cells $(TND_TEST_DATA))
	taskset -c 0 $(TIME).density_speed
	$(if $(TND_TEST_DATA),$(TIME).density_quality paper $(TND_TEST_DATA))
	$(if $(TND_TEST_DATA),$(TIME).density_quality nltcs $(TND_TEST_DATA))
	$(TIME).embedding_speed
	$(TIME).embedding_quality

# It needs 35 GB of disk, and deletes what it writes.
bench-large: $(BENCH)/installed
	$(TIME).out_of_core --gibibytes 4
	$(TIME).out_of_core --gibibytes 32
	folder=$$(mktemp -d) && trap 'rm -r $$folder' EXIT && \
		for task in make fit race; do $(TIME).density_scale $$task $$folder/rows || exit; done && \
		$(TIME).embedding_scale $$folder/cells

# An environment of their own, since nothing else needs PyTorch.
$(BENCH)/installed: pyproject.toml
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/python -m pip install --quiet --editable ".[bench]" torch
	touch $@

# pip cannot choose the oldest releases. An installed release that is within the bounds would stay, hence --clear.
$(LOWEST)/installed-test: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST)/bin/python --resolution lowest-direct \
		--only-binary :all: --editable ".[test]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One marker for each extra, so that a change to pyproject.toml installs again.
$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
