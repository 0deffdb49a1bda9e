PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest

.PHONY: demo test test-slow test-accelerated test-torch test-oldest test-arm test-dask mutants lint docs stubs

demo: .venv/with-examples
	sh scripts/with_graphviz.sh $(BIN)/python examples/demo.py

test: .venv/with-test
	sh scripts/with_graphviz.sh $(BIN)/python -m pytest -n auto -m "not slow" $(ARGS)

test-slow: .venv/with-test
	$(BIN)/python -m pytest -n auto -m slow $(ARGS)

test-accelerated: .venv/with-test
	$(BIN)/python -m pytest -n auto -m "not slow" --accelerate tests/core tests/nn tests/optim $(ARGS)

test-torch: .venv/with-test .venv/with-torch .venv/with-jax
	$(BIN)/python -m pytest -n auto tests/against_torch $(ARGS)

test-oldest: .venv/with-test
	$(PYTHON) -m venv --clear $(OLDEST)
	$(BIN)/python .ci/floors.py > $(OLDEST)/floors.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/floors.txt --editable ".[test]"
	$(OLDEST)/bin/python -m pytest -n auto -m "not slow" $(ARGS)

test-arm: .venv/with-test
	.ci/arm $(ARGS)

test-dask: .venv/with-dask
	$(BIN)/python .ci/dask_sweep.py

mutants: .venv/with-test
	$(BIN)/python -m tests.mutation $(ARGS)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/with-dev
	$(BIN)/mkdocs build --strict

stubs: .venv/with-test
	$(BIN)/python scripts/make_stubs.py

.venv/bin/pip:
	sh scripts/make_venv.sh $(PYTHON) .venv

.venv/with-%: pyproject.toml | .venv/bin/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
