# Each target first sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: bench test lint inspect

# The main job: train on real data through the kernels, then benchmark them and plot.
bench: $(VENV)/.ready
	$(BIN)/python -P examples/digits_mlp.py
	$(BIN)/tilewise bench $(ARGS)

test: $(VENV)/.ready
	$(BIN)/pytest -q -n auto --maxprocesses 8 $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

inspect: $(VENV)/.ready
	$(BIN)/tilewise inspect $(ARGS)

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[test,lint]"
	touch $@
