PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock
ARGS ?=
# Tests and benchmarks start many interpreters, which should not each compile everything.
unexport PYTHONDONTWRITEBYTECODE
export PYTHONPATH := $(CURDIR)/tools

.PHONY: demo test lint format generate docs release-check lock bench compat compat-django compat-redis-py lanes redis-it soak

demo: .venv/core
	$(BIN)/python examples/catalogue.py

test: .venv/dev
	$(BIN)/python -m harness.programs
	$(BIN)/python -m harness.modules
	$(BIN)/pytest -n auto --dist loadfile -m "not lanes" $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -m codegen --check

format: .venv/dev
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .

generate: .venv/dev
	$(BIN)/python -m codegen

docs: .venv/docs
	$(BIN)/mkdocs $(or $(ARGS),build)

release-check: .venv/dev
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/python -m release $(ARGS)

bench: .venv/bench
	$(BIN)/python -m benchmarks $(ARGS)

compat: .venv/dev
	$(BIN)/python -m compat $(ARGS)

compat-django: .venv/dev
	$(BIN)/python -m compat.django_cache $(ARGS)

compat-redis-py: .venv/dev
	$(BIN)/python -m compat.redis_py $(ARGS)

lanes: .venv/dev
	@# The failover tests mostly wait, and each takes up to a minute. On few cores, six workers
	@# slow the other tests several times, so the timeout is longer than in `make test`.
	$(BIN)/pytest -n 6 --dist worksteal --timeout 600 -m "lanes or topologies" $(ARGS)

redis-it: .venv/dev
	$(BIN)/pytest -m integration tests/adapter $(ARGS)

soak: .venv/dev
	$(BIN)/python -m soak $(ARGS)

lock: .venv/core
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --group docs --group lint --group test --group bench \
		--universal --python-version 3.11 --no-header --no-annotate --quiet -o requirements.lock

.venv/core: pyproject.toml requirements.lock
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(INSTALL) --editable .
	touch $@

.venv/dev: .venv/core
	$(INSTALL) --editable ".[all]" --group docs --group lint --group test
	touch $@

.venv/docs: .venv/core
	$(INSTALL) --group docs
	touch $@

.venv/bench: .venv/dev
	$(INSTALL) --group bench
	@# Both glide packages install glide_shared, and only the newer copy suits both.
	$(INSTALL) --force-reinstall --no-deps valkey-glide
	touch $@
