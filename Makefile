# The Python that .venv is made from.
PYTHON ?= python3
# The torch to install, and the index to take it from. See "Installing" in docs/devices.md.
TORCH ?= torch==2.13.0
TORCH_INDEX ?=
# The Triton that goes with that torch.
TRITON := triton==3.7.1
DEVICE ?= cuda

BIN := .venv/bin
# In their own order, as xdist would leave the files with few and slow tests for the end.
WORKERS := -n 2 --dist loadfile --no-loadscope-reorder
QUICK := ops data/tokens data/chat models/moe/test_model.py models/encoder recipes/pretrain/test_dense.py

.PHONY: demo setup test test-quick lint gpu-compile gpu-check

demo: .venv/.core
	$(BIN)/treadle train demo

setup: .venv/.everything

# The tests start many processes. Under PYTHONDONTWRITEBYTECODE, each would compile the source again.
test: setup
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest $(WORKERS)

test-quick: setup
	$(BIN)/pytest $(WORKERS) -m "not slow" $(QUICK:%=tests/%)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-compile: setup .venv/triton
	PYTHONPATH=.venv/triton $(BIN)/python scripts/gpu_compile $(FLAGS)

# It installs nothing. Without a .venv it takes PYTHON as it is, such as a GPU image's own.
gpu-check:
	$(if $(wildcard .venv/.core),$(BIN)/python,$(PYTHON)) scripts/gpu_check --device $(DEVICE) $(FLAGS)

$(BIN)/python:
	$(PYTHON) scripts/check_platform.py "$(TORCH)"
	$(PYTHON) -m venv .venv

.venv/.torch: | $(BIN)/python
	$(BIN)/python scripts/check_platform.py "$(TORCH)"
	@echo "Installing $(TORCH). On Linux it comes with CUDA, about 3 GB. docs/devices.md tells how to take another build."
	$(BIN)/pip install $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) "$(TORCH)"
	touch $@

.venv/.core: pyproject.toml | .venv/.torch
	$(BIN)/pip install -e .
	touch $@

.venv/.everything: pyproject.toml | .venv/.torch
	$(BIN)/pip install -e ".[all,dev]"
	touch $@ .venv/.core

# In a folder of its own, where training does not find it.
.venv/triton: | .venv/.torch
	$(BIN)/pip install --no-deps --target $@ $(TRITON)
