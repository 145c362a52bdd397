# Each target sets up what it needs in $(VENV). Only Python 3.11 or newer has to be there.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
FUZZ ?= 1000
RUNS ?= 300
STACKS ?= 500
BIN = $(VENV)/bin

.PHONY: install demo test fuzz lint docs bench
.PRECIOUS: $(VENV)/installed-%

install: $(VENV)/installed-$(EXTRAS)

demo: $(VENV)/installed-examples
	$(BIN)/python examples/digits.py

test: install
	$(BIN)/python -m pytest -q -n auto --dist worksteal $(ARGS)

# Generated programs, and sequences of calls of fit, against plain JAX and Optax. Each of two processes tries FUZZ
# programs and RUNS sequences, with new random seeds. Then the gradient check on 200 hard inputs for each of
# eight sound layers, all foreign code in layers, `keep` under each optimizer of Optax, and, with
# EXTRAS=dev,torch, STACKS generated PyTorch models against their ports.
fuzz: install
	LAYERSEQ_FUZZ=$(FUZZ) $(BIN)/python -m pytest -q -n 2 -rP tests/compiler/runtime/test_programs.py
	LAYERSEQ_RUNS=$(RUNS) $(BIN)/python -m pytest -q -n 2 -rP tests/training/test_laws.py
	LAYERSEQ_SEEDS=200 $(BIN)/python -m pytest -q -n 2 tests/testing/test_gradients.py -k no_false_alarm
	LAYERSEQ_FOREIGN=1 $(BIN)/python -m pytest -q -n 2 tests/compiler/foreign
	LAYERSEQ_OPTAX=1 $(BIN)/python -m pytest -q -n 2 tests/resizing/test_training.py -k keep_equals
ifneq ($(findstring torch,$(EXTRAS)),)
	LAYERSEQ_STACKS=$(STACKS) $(BIN)/python -m pytest -q tests/porting -k generated_stacks
endif

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/typed/program.py

docs: $(VENV)/installed-docs
	$(BIN)/pdoc --docformat google --no-show-source -t docs/template -o out/reference layerseq

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check -e ".[$*]"
	touch "$@"
