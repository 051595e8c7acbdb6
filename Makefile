PYTHON ?= python3
# The torch that `make cuda-check` passes on. For another: make TORCH=2.14.1
TORCH ?= 2.13.0
BIN := .venv/bin
ON_NULL_GPU := tests/cuda/null_gpu.py -m pytest -n 2 --maxschedchunk=1 tests/cuda

.PHONY: train test slow-test lint wheel-check cuda-check full-check gpu-check always

train: .venv/requirements.txt
	$(BIN)/python train.py
	$(BIN)/python sample.py --start="def "

test: .venv/requirements-dev.txt
	$(BIN)/python -m pytest -n 2 -m "not slow and not exhaustive"

# The tests that compile, start processes, or train a published model.
slow-test: .venv/requirements-dev.txt
	$(BIN)/python -m pytest -n 2 --maxschedchunk=1 -m "slow and not exhaustive"

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-check: .venv/requirements.txt
	bash .ci/wheel

# torch's CUDA build on a null GPU. It needs no card, and has an environment of 5 GB for each of two versions.
cuda-check: .venv-cuda-$(TORCH)/ready .venv-cuda-oldest/ready
	.venv-cuda-$(TORCH)/bin/python $(ON_NULL_GPU) -m "not exhaustive"
	.venv-cuda-oldest/bin/python $(ON_NULL_GPU) -m oldest

# What CI has no time for. Triton's interpreter cannot run the oldest torch's kernels.
full-check: .venv/requirements-dev.txt .venv-cuda-$(TORCH)/ready .venv-cuda-oldest/ready
	$(BIN)/python -m pytest -n 2 --maxschedchunk=1 -m exhaustive
	.venv-cuda-$(TORCH)/bin/python $(ON_NULL_GPU) -m exhaustive
	.venv-cuda-oldest/bin/python $(ON_NULL_GPU) -m "not oldest" --ignore=tests/cuda/test_values.py

# It downloads nothing, so it uses .venv if that is there, and else the Python at hand. FLAGS go to pytest.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -u -m pytest tests/gpu -v -s --tb=line --durations=5 $(FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A torch that was asked for stays until another is.
.venv/torch: $(if $(filter file,$(origin TORCH)),,always) | $(BIN)/python
	$(BIN)/pip install --quiet torch==$(TORCH)
	touch $@

always:

.venv/%.txt: %.txt requirements.txt .venv/torch
	$(BIN)/pip install --quiet -r $<
	cp $< $@

.venv-cuda-oldest/ready: tests/cuda/oldest.txt tests/cuda/requirements.txt requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	touch $@

# With three equals signs, pip takes no build that is for the CPU alone.
.venv-cuda-%/ready: tests/cuda/requirements.txt requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch===$* -r $<
	touch $@
