PYTHON ?= python3
BIN := .venv/bin
# uv does not read pip's setting, which is how a machine offers torch's small CPU build.
ifdef PIP_FIND_LINKS
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
endif
# Without cached bytecode, each import of torch takes several times as long.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt
PYTEST_BY_FILE := $(BIN)/pytest --dist loadfile
# tools/cluster/isolate leaves no way to the Hub.
FETCH_TOKENIZER := $(BIN)/python -c 'from tools.support.models import model_folder; model_folder("smollm2")'
FETCH_MODEL := $(BIN)/python -c 'from tests.engines.support import real_model; real_model()'
LONG_OUTAGES := tests/full/cluster/test_long_outages.py tests/full/cluster/test_engine_restart.py
FULL := test test-sglang test-vllm test-install test-lowest test-viewer check-deploy test-cluster \
	test-outages test-redis test-ray test-scale test-harnesses test-frameworks test-harbor test-trainers test-slime test-granite

.DEFAULT_GOAL := help
.PHONY: help demo train train-dialogue bench cluster chaos lint format openapi constraints setup haproxy iproute2 test-full $(FULL)

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-16s %s\n", $$1, $$2}' Makefile

demo: .venv/local ## Record a batch of episodes from a real model
	$(BIN)/rollout-gateway demo

train: .venv/dev ## Train that model with GRPO through the gateway
	$(BIN)/python -m examples.train_grpo $(ARGS)

train-dialogue: .venv/dev ## Train it through a buffer, talking to a frozen user
	$(BIN)/python -m examples.train_dialogue $(ARGS)

bench: setup ## CPU, latency and memory beside a bare relay; how busy the engine stays
	$(BIN)/python -m benchmarks $(ARGS)

cluster: haproxy ## The balancer, replicas, Redis and an engine, as processes
	$(BIN)/python -m tools.cluster $(ARGS)

chaos: haproxy iproute2 ## 1,000 sessions through crashes, silent replicas, a bad worker, a failover and weight updates
	$(FETCH_TOKENIZER)
	tools/cluster/isolate $(BIN)/python -m tools.chaos $(ARGS)

# Many tests wait on timers and processes, so it takes more than two workers to fill two cores.
test: setup ## The default tests
	$(PYTEST_BY_FILE) --numprocesses 3

test-full: $(FULL) ## Those, and all that follow

test-sglang: setup ## Real SGLang, on the CPU
	$(BIN)/pytest tests/full/sglang $(ARGS)

test-vllm: setup ## Real vLLM, on the CPU
	$(BIN)/pytest tests/full/vllm $(ARGS)

test-install: setup ## Each extra with no constraints, in clean environments
	$(BIN)/pytest tests/full/install/test_install.py $(ARGS)

test-lowest: setup ## Each extra with the oldest libraries that it allows
	$(BIN)/pytest tests/full/install/test_lowest.py $(ARGS)

test-viewer: setup ## The viewer, in headless Chromium and Firefox
	@command -v chromium >/dev/null || scripts/install-system-package '--no-install-recommends chromium' chromium
	@command -v firefox >/dev/null || scripts/install-system-package '--no-install-recommends firefox-esr' firefox
	$(BIN)/pytest --numprocesses 2 tests/full/viewer $(ARGS)

check-deploy: setup ## Validate the deployment files
	deploy/install-tools.sh
	$(BIN)/pytest tests/full/deploy $(ARGS)

test-cluster: haproxy iproute2 ## The cluster, and a small chaos run
	$(FETCH_TOKENIZER)
	$(FETCH_MODEL)
	tools/cluster/isolate $(PYTEST_BY_FILE) --numprocesses 2 tests/full/cluster tests/full/chaos \
		$(addprefix --ignore=,$(LONG_OUTAGES))

test-outages: haproxy iproute2 ## Replicas that are cut off, stall, or drain for minutes; an engine that is away for one
	$(FETCH_TOKENIZER)
	$(FETCH_MODEL)
	tools/cluster/isolate $(BIN)/pytest $(LONG_OUTAGES) $(ARGS)

test-redis: setup ## Redis Cluster, TLS and Valkey
	@command -v valkey-server >/dev/null || test -x .venv-valkey/bin/valkey-server \
		|| micromamba create --quiet --yes --prefix ./.venv-valkey --channel conda-forge valkey-server \
		|| { echo "Put valkey-server or micromamba on the PATH."; exit 1; }
	PATH="$$PATH:$(CURDIR)/.venv-valkey/bin" $(BIN)/pytest tests/full/redis

test-ray: setup ## The Ray runner, on a local Ray
	$(INSTALL) --group ray
	tests/full/ray/run

test-scale: setup ## 4,096 episodes from one process
	$(BIN)/pytest tests/full/scale

test-harnesses: setup ## Claude Code, Codex and the other real agents
	tests/full/harnesses/run

test-frameworks: setup ## The examples for OpenEnv and LangGraph
	tests/full/frameworks/run

test-harbor: setup ## Real Harbor trials, in a sandbox that needs no Docker
	tests/full/harbor/run

test-trainers: setup ## The trainers' own classes, and two steps of training
	sh tests/full/trainers/run.sh

test-slime: setup ## slime and miles, from SLIME_CHECKOUT and MILES_CHECKOUT
	tests/full/slime/run $(ARGS)

test-granite: setup ## A real tool call by Granite 3.1 (1B; needs 2.7 GB of disk and 8 GB of memory)
	$(BIN)/pytest tests/full/granite $(ARGS)

lint: .venv/dev ## ruff, mypy and import-linter
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev ## Format the code
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

openapi: .venv/local ## Write docs/openapi.json anew
	$(BIN)/python scripts/openapi.py > docs/openapi.json

constraints: $(BIN)/uv ## Pin what pyproject.toml newly needs
	$(BIN)/uv pip compile --quiet --no-header --no-annotate --output-file constraints.txt \
		pyproject.toml --extra local --group dev --group ray
	sed -i 's/+cpu$$//' constraints.txt

setup: .venv/dev ## Install all that the default tests need
	@command -v redis-server >/dev/null || scripts/install-system-package redis-server redis

haproxy: setup
	deploy/install-tools.sh haproxy

iproute2:
	@PATH="$$PATH:/usr/sbin:/sbin" command -v ip >/dev/null || scripts/install-system-package iproute2 iproute

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.13.15

.venv/local: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[local]'
	@touch $@

.venv/dev: .venv/local
	$(INSTALL) --group dev
	@touch $@
