# Each target sets up what it needs in $(VENV). Only Python 3.11 or newer has to be there.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN = $(VENV)/bin

.PHONY: install demo test lint bench
.PRECIOUS: $(VENV)/installed-%

install: $(VENV)/installed-$(EXTRAS)

demo: $(VENV)/installed-examples
	$(BIN)/python examples/digits.py

test: install
	$(BIN)/python -m pytest -q -n auto $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check -e ".[$*]"
	touch "$@"
