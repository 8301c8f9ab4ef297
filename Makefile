PYTHON ?= python3
BIN := .venv/bin
TORCH := $(shell grep '^torch==' constraints.txt)

.PHONY: demo test test-real lint benchmark

demo: .venv/.ready
	$(BIN)/rollgym demo

test: .venv/.ready
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-real: .venv/.ready .venv-sglang/.ready
	$(BIN)/pytest -m real

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.ready
	$(BIN)/python -m benchmarks.engine

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --constraint constraints.txt
	$(BIN)/pip install --quiet --editable ".[local,dev]" --constraint constraints.txt
	touch $@

.venv-sglang/.ready: tests/real/requirements.txt
	$(PYTHON) -m venv .venv-sglang
	.venv-sglang/bin/pip install --quiet $(TORCH)
	.venv-sglang/bin/pip install --quiet --no-deps --requirement $<
	touch $@
