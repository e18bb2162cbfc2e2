PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test trial lint wheel-test bench soak fuzz schema

demo: .venv/demo
	@exec $(BIN)/python -m demo

test: .venv/test
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest $(ARGS)
	@$(BIN)/coverage combine --quiet
	$(BIN)/coverage report $(if $(ARGS),--fail-under=0)

trial: .venv/test
	$(BIN)/python -m twisted.trial tests

lint: .venv/lint .venv/test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-test: .venv/lint
	$(BIN)/python .ci/installs.py

bench: .venv/bench
	$(BIN)/python -m bench $(ARGS)

soak: .venv/test
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: .venv/fuzz
	$(BIN)/python -m tests.fuzz rewriter $(ARGS)
	$(BIN)/python -m tests.fuzz paths $(ARGS)

schema: .venv/test
	$(BIN)/hairproxy schema > etc/config.schema.json

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One marker file for each installed extra.
.venv/%: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
