# Each target first sets up what it needs, in $(VENV). With `VENV=` it installs nothing, and runs this checkout
# on $(PYTHON), which must have the dependencies.
PYTHON ?= python3
VENV ?= .venv
ifeq ($(VENV),)
RUN := PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -P
else
RUN := $(VENV)/bin/python -P
READY := $(VENV)/.ready
endif

.PHONY: bench test lint inspect tune gpu docs

# The main job: train on real data through the kernels, then benchmark them and plot.
bench: $(READY)
	$(RUN) examples/digits_mlp.py
	$(RUN) -m tilewise bench $(ARGS)

test: $(READY)
	$(RUN) -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

inspect: $(READY)
	$(RUN) -m tilewise inspect $(ARGS)

tune: $(READY)
	$(RUN) -m tilewise tune $(ARGS)

# The tests and a pass over every suite, on a GPU and within eight minutes.
gpu: $(READY)
	$(RUN) .ci/gpu.py $(ARGS)

# The table in docs/pins.md, from the code.
docs: $(READY)
	$(RUN) docs/pins.py docs/pins.md

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable ".[test,lint]"
	touch $@
