# Each target but gpu-check sets up what it needs, in .venv or beside it.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# CuPy's wheel must match the driver. Without a GPU, the tests run one over a stand-in.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
GPU_EXTRA := $(if $(CUDA),$(if $(filter 12,$(CUDA)),cuda12,cuda13))

# The tests need only PyTorch's CPU build. It goes in first, because the CUDA build asks for another
# version of cuda-bindings than the stand-in does. With TORCH= it is left out, and its tests skip.
TORCH ?= torch==2.13.0

OLDEST := $(VENV)-oldest
NEWEST := $(VENV)-newest
NEWEST_PYTHON ?= 3.13
# The tests would skip what an older zarr lacks, so the installation must fail instead.
ARRAY_LIBRARIES := 'zarr>=3.5' h5py hdf5plugin xarray netCDF4 'dask[array]' obstore requests s3fs
SNIPPETS := tests/test_docs.py::test_a_pages_snippets_run_as_one_program
ALL_EXTRAS := arrow,cluster,hdf5,nvtx,plot,remote,testing,zarr,$(or $(GPU_EXTRA),stand-in)

# The name reaches the demo through the environment, so that no shell reads it.
unexport FILE
export DEMO_FILE := $(value FILE)

.PHONY: demo test test-oldest test-newest lint bench soak mutants gpu-check

demo: $(VENV)/.user
	$(BIN)/python examples/demo.py $${DEMO_FILE:+"$$DEMO_FILE"}

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python -m pytest -q -n auto --maxprocesses 8 $(TESTS)

# These libraries work on the host alone, so CuPy is left out. A failed import would only skip tests.
test-newest: $(NEWEST)/bin/python
	$< -m pip install -q -U -e '.[testing]' $(ARRAY_LIBRARIES) pillow pytest pytest-timeout pytest-xdist
	$< -c 'import dask.array, h5py, hdf5plugin, netCDF4, obstore, s3fs, xarray, zarr'
	$< -m pytest -q -n auto --maxprocesses 8 tests/arrays '$(SNIPPETS)[README.md]' '$(SNIPPETS)[arrays.md]'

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
	$(PYTHON) -m tests.gpu_check gpu-results --minutes 60 $(STEPS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The newest zarr needs a newer Python than vppacc does. conda-forge's also lacks some of `os`.
$(NEWEST)/bin/python:
	micromamba create -q -y -p $(abspath $(NEWEST)) --override-channels -c conda-forge python=$(NEWEST_PYTHON) pip

$(VENV)/.user: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.$(if $(GPU_EXTRA),[$(GPU_EXTRA)])'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(if $(TORCH),$(BIN)/python -m pip install -q '$(TORCH)')
	$(BIN)/python -m pip install -q -e '.[dev,$(or $(GPU_EXTRA),stand-in)]'
	touch $@

# Each package that pyproject.toml names gets its lowest allowed version. The tools get their latest.
$(OLDEST)/.ready: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python -m pip install -q uv pytest pytest-timeout pytest-xdist $(if $(TORCH),'$(TORCH)')
	$(OLDEST)/bin/uv pip install -q --python $(OLDEST) --resolution lowest-direct -e '.[$(ALL_EXTRAS)]'
	touch $@
