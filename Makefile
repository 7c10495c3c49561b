PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench pins

demo: .venv/product
	@$(BIN)/waypost demo

test: .venv/tools
	$(BIN)/pytest -n 3

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/product
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/waiting.py

# Moves every pin to its newest release.
pins:
	rm -rf .venv/pins && $(PYTHON) -m venv .venv/pins
	.venv/pins/bin/pip install --quiet -e '.[all]' -r requirements-dev.in
	.venv/pins/bin/pip freeze --exclude-editable > requirements-dev.txt
	rm -rf .venv/pins

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Waypost needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c requirements-dev.txt -e '.[all]'
	@touch $@

.venv/tools: .venv/product
	$(BIN)/pip install --quiet -r requirements-dev.txt
	@touch $@
