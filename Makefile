PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint wheel-check gpu-check

train: .venv/requirements.txt
	$(BIN)/python train.py
	$(BIN)/python sample.py --start="def "

test: .venv/requirements-dev.txt
	$(BIN)/python -m pytest

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-check: .venv/requirements.txt
	bash .ci/wheel

# It downloads nothing, so it uses .venv if that is there, and else the Python at hand.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) bench.py gpu-check

# Without a GPU, torch is the release that the figures in docs/ were measured with, where that is to be had.
$(BIN)/python:
	$(PYTHON) -m venv .venv
	command -v nvidia-smi || $(BIN)/pip install --quiet torch==2.13.0 || true

.venv/%.txt: %.txt requirements.txt | $(BIN)/python
	$(BIN)/pip install --quiet -r $<
	cp $< $@
