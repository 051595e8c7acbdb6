PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test slow-test lint wheel-check cuda-check gpu-check

train: .venv/requirements.txt
	$(BIN)/python train.py
	$(BIN)/python sample.py --start="def "

test: .venv/requirements-dev.txt
	$(BIN)/python -m pytest -n 2 -m "not slow"

# The tests that compile, or train a published model.
slow-test: .venv/requirements-dev.txt
	$(BIN)/python -m pytest -n 2 --maxschedchunk=1 -m slow

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-check: .venv/requirements.txt
	bash .ci/wheel

# torch's CUDA build on a null GPU. It needs no card, and has an environment of its own, of 5 GB.
cuda-check: .venv-cuda/requirements.txt
	.venv-cuda/bin/python tests/cuda/null_gpu.py -m pytest -n 2 --maxschedchunk=1 tests/cuda

# It downloads nothing, so it uses .venv if that is there, and else the Python at hand.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) bench.py gpu-check $(FLAGS)

# Without a GPU, torch is the release that the figures in docs/ were measured with, where that is to be had.
$(BIN)/python:
	$(PYTHON) -m venv .venv
	command -v nvidia-smi || $(BIN)/pip install --quiet torch==2.13.0 || true

.venv/%.txt: %.txt requirements.txt | $(BIN)/python
	$(BIN)/pip install --quiet -r $<
	cp $< $@

.venv-cuda/requirements.txt: tests/cuda/requirements.txt requirements.txt
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet -r $<
	cp $< $@
