PYTHON ?= python3
BIN := .venv/bin

# The tests start hundreds of Python processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint benchmarks

demo: .venv/demo-installed
	$(BIN)/pytest fixtures/sprayer -rP --no-header

quick: .venv/installed
	$(BIN)/pytest -n auto --dist worksteal -ra -m quick

test: .venv/installed
	$(BIN)/pytest -n auto --dist worksteal -ra

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmarks: .venv/installed
	$(BIN)/python benchmarks/against_qemu.py
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/single_calls.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/interfaces.py
	$(BIN)/python benchmarks/search.py
	$(BIN)/python benchmarks/serial_line.py

.venv/installed: .venv/demo-installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/demo-installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[build]'
	touch $@
