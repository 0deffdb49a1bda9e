PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs

demo: .venv/with-examples
	$(BIN)/python examples/demo.py

test: .venv/with-test
	$(BIN)/python -m pytest -n auto $(ARGS)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/with-dev
	$(BIN)/mkdocs build --strict

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
