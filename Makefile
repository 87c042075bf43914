PYTHON ?= python3
# Pinned so that Umbel and its peers are measured on one torch. Umbel itself takes any from 2.11 on.
TORCH ?= torch==2.13.0
OLDEST_TRANSFORMERS := 5.19.0
TRL_VERSIONS := 1.14.2 1.20.0
BIN := .venv/bin

.PHONY: demo test test-oldest lint bench differential comparison

demo: .venv/ready
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 8 $(ARGS)

test-oldest: .venv/ready .venv/oldest/ready
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest -q -n auto --maxprocesses 8 $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready $(TRL_VERSIONS:%=.venv-trl-%/ready)
	$(BIN)/python -m benchmarks.speed $(foreach v,$(TRL_VERSIONS),--peer "TRL $(v)" .venv-trl-$(v)/bin/python) $(ARGS)

differential: .venv/ready .venv-trl-1.20.0/ready
	$(BIN)/python -m benchmarks.differential --trl-python .venv-trl-1.20.0/bin/python

comparison: .venv/ready
	$(BIN)/python -m benchmarks.comparison $(ARGS)

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$(TORCH)"
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

.venv/oldest/ready: | .venv/ready
	$(BIN)/pip install -q --no-deps --upgrade --target .venv/oldest transformers==$(OLDEST_TRANSFORMERS)
	touch $@

.venv-trl-%/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q "$(TORCH)"
	$(@D)/bin/pip install -q trl==$*
	touch $@
