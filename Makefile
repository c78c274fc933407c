# Every target sets up what it needs, in .venv, with the Python of .python-version.
VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin

.PHONY: demo test test-integration test-slow test-gpu r lint docs validate bench bench-peers bench-scale bench-kernel bench-gpu package clean

demo: .venv/has-package
	$(BIN)/jaxjoint demo

test: .venv/has-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder -q

test-integration: .venv/has-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -q -m 'integration and not slow'

# R and reticulate, for the test of the manual's R page. This needs micromamba.
r: .venv/has-package
	test -x .venv/r/bin/Rscript || micromamba create -q -y -p $(CURDIR)/.venv/r -c conda-forge r-reticulate r-survival

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/has-dev
	$(BIN)/mkdocs build --strict

test-slow: .venv/has-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -q -m slow

validate: .venv/has-dev
	$(BIN)/python studies/calibration.py $(ARGS)
	$(BIN)/python studies/association.py $(ARGS)
	$(BIN)/python studies/decisions.py $(ARGS)
	$(BIN)/python studies/random_model_study.py $(ARGS)
	$(MAKE) test-slow
	$(BIN)/python studies/default_priors.py --method optimize $(ARGS)

bench: .venv/has-bench
	$(BIN)/python benchmarks/sweep.py $(ARGS)

bench-peers: .venv/has-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-scale: .venv/has-bench
	$(BIN)/python benchmarks/scale.py $(ARGS)

bench-kernel: .venv/has-package
	$(BIN)/python benchmarks/kernel.py $(ARGS)

# These two install nothing, and so need no network. GPU_PYTHON must have jaxjoint's needs, JAX for CUDA and pytest.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) python3)

test-gpu:
	PYTHONPATH=. $(GPU_PYTHON) -m pytest -q -rs -m gpu tests/integration/test_gpu.py

bench-gpu:
	PYTHONPATH=. $(GPU_PYTHON) benchmarks/scale.py --gpu $(ARGS)

# Install a wheel in a clean environment, and run the demo from outside the checkout.
package: .venv/has-package
	tmp=$$(mktemp -d) && trap 'rm -rf "$$tmp"' EXIT && \
	$(BIN)/pip wheel -q --no-deps -w "$$tmp" . && $(BIN)/python -m venv "$$tmp/env" && cd "$$tmp" && \
	env/bin/pip install -q jaxjoint-*.whl && env/bin/jaxjoint demo

clean:
	rm -rf .venv build dist site benchmarks/out studies/out

$(BIN)/python$(VERSION):
	@$(PYTHON) -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")' || \
	{ echo "jaxjoint needs Python $(VERSION). Install it, or name it: make PYTHON=/path/to/python$(VERSION)" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/has-package: pyproject.toml $(BIN)/python$(VERSION)
	$(BIN)/pip install -q --disable-pip-version-check -e .
	@touch $@

.venv/has-%: .venv/has-package
	$(BIN)/pip install -q --disable-pip-version-check -e '.[$*]'
	@touch $@
