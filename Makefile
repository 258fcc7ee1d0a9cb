PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint reference bench

demo: $(VENV)/installed-netcdf
	$(BIN)/tnd run pipelines/quickstart.yaml --overwrite

test: $(VENV)/installed-test
	$(BIN)/python -m pytest

lint: $(VENV)/installed-lint $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/installed-test
	$(BIN)/python docs/make_reference.py

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks.decompositions
	$(BIN)/python -m benchmarks.passes

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One marker for each extra, so that a change to pyproject.toml installs again.
$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
