# Each target but gpu-check sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# CuPy's wheel must match the driver. Without a GPU, the tests run one over a stand-in.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
GPU_EXTRA := $(if $(CUDA),$(if $(filter 12,$(CUDA)),cuda12,cuda13))

# The tests need only PyTorch's CPU build. It goes in first, because the CUDA build asks for another
# version of cuda-bindings than the stand-in does. With TORCH= it is left out, and its tests skip.
TORCH ?= torch==2.13.0

# The name reaches the demo through the environment, so that no shell reads it.
unexport FILE
export DEMO_FILE := $(value FILE)

.PHONY: demo test lint bench soak mutants gpu-check

demo: $(VENV)/.user
	$(BIN)/python examples/demo.py $${DEMO_FILE:+"$$DEMO_FILE"}

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m tests.benchmarks $(NAMES)

soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak
	$(BIN)/python -m tests.soak_signals

mutants: $(VENV)/.dev
	$(BIN)/python -m tests.mutants

gpu-check:
	$(PYTHON) -m tests.gpu_check gpu-report.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.user: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.$(if $(GPU_EXTRA),[$(GPU_EXTRA)])'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(if $(TORCH),$(BIN)/python -m pip install -q '$(TORCH)')
	$(BIN)/python -m pip install -q -e '.[dev,$(or $(GPU_EXTRA),stand-in)]'
	touch $@
