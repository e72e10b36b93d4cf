PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=worksteal

.PHONY: demo test test-slow lint

demo: $(VENV)/.has-fsljax
	PATH="$(abspath $(BIN)):$$PATH" fsljax train --config=quickstart
	@echo "  (after \`source $(BIN)/activate\`)"

test: $(VENV)/.has-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.has-test
	$(PYTEST) -m slow

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-fsljax: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
