PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run install launchers test soak lint format generate pin bench

run: .venv/installed  ## Serve the starter catalog on SQLite
	$(BIN)/trainshape serve --starter

install: .venv/installed-dev  ## Install the package and its development tools into .venv

launchers: install  ## Add torch and DeepSpeed, which some tests and benchmarks really run
	$(INSTALL) torch==2.13.0
	DS_BUILD_OPS=0 $(INSTALL) deepspeed==0.20.3

test: install  ## Run the tests; pass options as ARGS="-k slots"
	$(BIN)/python -m pytest $(ARGS)

soak: install  ## Run the long form of the fault tests
	$(BIN)/python -m tests.faults.soak $(ARGS)

lint: install  ## Check style, types, imports, and that the API breaks no released caller
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	$(BIN)/buf breaking proto --against proto/released.binpb

format: install
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

generate: install  ## Rewrite all that is generated from the protos and the commands
	$(BIN)/python scripts/generate.py
	$(BIN)/trainshape schema > docs/catalog.schema.json
	$(BIN)/python -m scripts.reference

pin: install  ## Pin the versions that are installed
	$(BIN)/python scripts/pin.py > constraints.txt

bench: launchers  ## Run every benchmark, or ARGS="selection", and rewrite docs/performance.md
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/installed
