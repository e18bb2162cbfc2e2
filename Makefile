PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test coverage compiled test-minimum trial lint wheel-test bench simulate soak soak-comfyui fuzz schema

demo: .venv/demo
	@exec $(BIN)/python -m demo

# Most tests wait on processes, so more run at once than there are cores.
PYTEST := -m pytest --numprocesses 8 --dist worksteal

test: .venv/test compiled
	$(BIN)/python $(PYTEST) $(ARGS)

coverage: .venv/test compiled
	$(BIN)/coverage erase
	$(BIN)/coverage run $(PYTEST) $(ARGS)
	@$(BIN)/coverage combine --quiet
	$(BIN)/coverage report $(if $(ARGS),--fail-under=0)

# Hundreds of gateways are started, and Python may have been told to keep no bytecode.
compiled: | $(BIN)/python
	@$(BIN)/python -m compileall -q hairproxy tests

# In an environment of its own, which is made anew whenever a bound changes.
test-minimum: .venv-minimum/installed compiled
	.venv-minimum/bin/python $(PYTEST) $(ARGS)

.venv-minimum/installed: pyproject.toml setup.py .ci/minimums.py
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python .ci/minimums.py > $(@D)/pins.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/pins.txt --editable '.[test]'
	@touch $@

trial: .venv/test compiled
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

simulate: .venv/test
	$(BIN)/python -m tests.simulation $(ARGS)

soak: .venv/test
	$(BIN)/python -m tests.soak $(ARGS)

soak-comfyui: .venv/test
	$(BIN)/python -m tests.soak.comfyui $(ARGS)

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
