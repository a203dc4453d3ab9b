PYTHON ?= python3
BIN := .venv/bin
# uv does not read pip's setting, which is how a machine offers torch's small CPU build.
ifdef PIP_FIND_LINKS
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
endif
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint constraints.txt

.DEFAULT_GOAL := help
.PHONY: help demo setup redis test lint format bench constraints

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-16s %s\n", $$1, $$2}' Makefile

demo: .venv/local ## Record a batch of episodes from a real model
	$(BIN)/rollout-gateway demo

test: setup ## The default tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/dev ## ruff, mypy and import-linter
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev ## Format the code
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench: setup ## CPU, latency and memory, beside a bare relay
	$(BIN)/python -m benchmarks $(ARGS)

constraints: $(BIN)/uv ## Pin what pyproject.toml newly needs
	$(BIN)/uv pip compile --quiet --no-header --no-annotate pyproject.toml --extra local --group dev -o constraints.txt
	sed -i 's/+cpu$$//' constraints.txt

setup: .venv/dev redis ## Install all that the default tests need

redis:
	@command -v redis-server >/dev/null || scripts/install-system-package redis-server redis

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.13.15

.venv/local: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[local]'
	@touch $@

.venv/dev: .venv/local
	$(INSTALL) --group dev
	@touch $@
