PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
QUICK := ops data/tokens data/chat models/moe/test_model.py models/encoder recipes/pretrain/test_dense.py

.PHONY: demo setup test test-quick lint gpu-check

demo: .venv/.core
	$(BIN)/treadle train demo

setup: .venv/.everything

test: setup
	$(BIN)/pytest -n 2 --dist loadfile

test-quick: setup
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow" $(QUICK:%=tests/%)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: setup
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'make gpu-check needs a CUDA device'"
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m gpu
	for workload in dense moe packed; do HF_HUB_OFFLINE=1 $(BIN)/python benchmarks/step.py $$workload --rounds 1 || exit 1; done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH) -e .
	touch $@

.venv/.everything: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH) -e ".[all,dev]"
	touch $@ .venv/.core
