PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0

.PHONY: demo setup test test-quick lint

demo: .venv/.core
	$(BIN)/treadle train demo

setup: .venv/.everything

test: setup
	$(BIN)/pytest -n 2 --dist loadfile

test-quick: setup
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH) -e .
	touch $@

.venv/.everything: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH) -e ".[all,dev]"
	touch $@ .venv/.core
