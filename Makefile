PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

.PHONY: demo test test-slow test-gpu benchmark docs lint install

demo: install
	$(BIN)/scoehr simulate --rows 4000 --out demo/simulated_ed.csv --overwrite
	$(BIN)/scoehr run demo/simulated_ed.csv --out demo/out --target admitted --workers 2 --overwrite

test: install
	$(BIN)/pytest

test-slow: install
	$(BIN)/pytest -m slow

# It needs no Ray. `make test-gpu GPU_PYTHON=python3` uses a CUDA image's own Python and installs nothing.
GPU_PYTHON ?= $(BIN)/python
test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),install)
	$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA device.")'
	PYTHONPATH=distributed$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON) -m pytest tests/devices

# make benchmark TABLES="data/diabetes data/support"; docs/benchmarks.md says what those are.
benchmark: install
	$(BIN)/python benchmarks/peers.py $(TABLES) --out results
	$(BIN)/python benchmarks/interfaces.py $(TABLES)

docs: install
	$(BIN)/python scripts/generate_api_reference.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

install: .venv/installed

# Where the machine lacks the interpreter, uv downloads it. `cd /` keeps pyenv from applying .python-version to python3.
.venv/created: .python-version
	if $(PYTHON) -c '' 2>/dev/null; then \
		$(PYTHON) -m venv --clear .venv; \
	elif command -v uv >/dev/null; then \
		uv venv --clear --seed --python $(PYTHON_VERSION) .venv; \
	else \
		(cd / && python3 -m venv '$(CURDIR)/.uv') && .uv/bin/pip install --quiet uv && \
		.uv/bin/uv venv --clear --seed --python $(PYTHON_VERSION) .venv; \
	fi
	touch $@

.venv/installed: .venv/created pyproject.toml constraints.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
