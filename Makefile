PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint install

demo: install
	$(BIN)/hpcpar submit jobs/spatial-pipeline.yaml --local
	$(BIN)/hpcpar submit jobs/averaging.yaml --local
	$(BIN)/hpcpar submit jobs/dbs.yaml --local

test: install
	$(BIN)/python -m compileall -q hpcpar tests/support
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[mpich,dev]'
	touch $@
