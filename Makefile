PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-slow test-cluster lint docs gpu-check

demo: $(INSTALLED)
	$(BIN)/python train.py

test: $(INSTALLED)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow and not cluster and not docs"

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

test-cluster: $(INSTALLED)
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m cluster

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m docs

# Installs nothing, so that it runs on a node without a network.
GPU_PYTHON := PYTHONPATH=src:$$PYTHONPATH $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	$(GPU_PYTHON) -m pytest -q -m cuda --no-skips
	$(GPU_PYTHON) benchmarks/train_step.py --device cuda --json $(or $(OUT),runs)/gpu-check.json

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
