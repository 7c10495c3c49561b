PYTHON ?= python3
VENV ?= .venv
TESTS ?= tests
BIN := $(VENV)/bin

.PHONY: demo test lint bench pins

demo: $(VENV)/product
	@$(BIN)/waypost demo

test: $(VENV)/tools
	$(BIN)/pytest -n 3 $(TESTS)

lint: $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/product
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/waiting.py

# Moves every pin to its newest release.
pins:
	rm -rf $(VENV)/pins && $(PYTHON) -m venv $(VENV)/pins
	$(VENV)/pins/bin/pip install --quiet -e '.[all]' -r requirements-dev.in
	$(VENV)/pins/bin/pip freeze --exclude-editable > requirements-dev.txt
	rm -rf $(VENV)/pins

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Waypost needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/product: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c requirements-dev.txt -e '.[all]'
	@touch $@

$(VENV)/tools: $(VENV)/product
	$(BIN)/pip install --quiet -r requirements-dev.txt
	@touch $@
