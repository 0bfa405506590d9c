PYTHON ?= python3
BIN := .venv/bin
# One more than two cores, since tests also wait. Each process pays for its own imports and PostgreSQL.
PROCESSES ?= 3
PYTEST := $(BIN)/pytest --numprocesses $(PROCESSES) --dist worksteal

# Tests and benchmarks start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: console demo test test-all lint format chaos bench

demo: .venv/.installed
	$(BIN)/python examples/checkout.py

console: .venv/.installed-web
	$(BIN)/python -m examples.console --open

test: .venv/.installed-dev
	$(PYTEST) -m 'not long'

# What `test` leaves out, so that `make test test-all` runs each test once.
test-all: .venv/.installed-dev
	$(PYTEST) -m long --timeout 400

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

chaos: .venv/.installed-dev
	$(BIN)/python -m tests.chaos

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
