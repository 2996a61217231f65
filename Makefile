PYTHON ?= python3
BIN := .venv/bin
# One at a time: they share a package cache.
CONDA_CREATE = flock Makefile micromamba create -q -y -p $(abspath $(@D)) -c conda-forge

.PHONY: demo test test-unit test-old test-slow test-wine lint environments

demo: .venv/.demo
	$(BIN)/whynan demo

test: .venv/.dev .venv-trackers/.ready .venv-tf/.ready .venv-jax/.ready .venv-jax-newest/.ready
	$(BIN)/python -m pytest -n auto -m "not (old or slow or wine)"

test-unit: .venv/.dev
	$(BIN)/python -m pytest tests/unit

test-old: .venv/.dev .venv-torch2.0/.ready .venv-torch1.9/.ready .venv-3.7/.ready .venv-tf23/.ready .venv-mge/.ready
	$(BIN)/python -m pytest -n auto -m "old and not slow"

test-slow: environments
	$(BIN)/python -m pytest -n auto -m slow

test-wine: .venv/.dev .venv-wine/.ready
	$(BIN)/python -m pytest tests/wine

environments: .venv/.dev .venv-trackers/.ready .venv-pocl/.ready .venv-tf/.ready .venv-jax/.ready .venv-jax-newest/.ready .venv-torch2.0/.ready .venv-torch1.9/.ready .venv-3.7/.ready .venv-tf23/.ready .venv-mge/.ready

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.demo: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile torch==2.13.0 numpy -e .
	touch $@

.venv/.dev: .venv/.demo
	$(BIN)/python -m pip install -q --no-compile -e '.[dev]'
	touch $@

# Each other framework has an environment of its own, with no whynan in it.

.venv-3.%/.ready:
	$(CONDA_CREATE) python=3.$* pip
	touch $@

.venv-tf/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q --no-compile tensorflow-cpu
	touch $@

.venv-jax/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q --no-compile jax optax flax equinox keras
	touch $@

# JAX drops old Pythons early. Flax's NNX lags behind it, so the libraries stay in the environment above.
.venv-jax-newest/.ready:
	$(CONDA_CREATE) python=3.13 pip
	$(@D)/bin/python -m pip install -q --no-compile jax optax
	touch $@

# Apart, since trainers start to log to any of these that they find.
.venv-trackers/.ready: .venv/.dev
	$(BIN)/python -m pip install -q --no-compile --upgrade --no-warn-conflicts --target $(@D) wandb mlflow-skinny tensorboard
	touch $@

.venv-tf23/.ready: .venv-3.8/.ready
	.venv-3.8/bin/python -m venv $(@D)
	$(@D)/bin/python -m pip install -q --no-compile 'tensorflow-cpu==2.3.*' 'protobuf<3.21'
	touch $@

.venv-mge/.ready: .venv-3.8/.ready
	.venv-3.8/bin/python -m venv $(@D)
	$(@D)/bin/python -m pip install -q --no-compile 'megengine==1.13.*'
	touch $@

.venv-torch2.0/.ready:
	$(CONDA_CREATE) python=3.10 pytorch-cpu=2.0 'numpy<2' tomli matplotlib-base
	touch $@

.venv-torch1.9/.ready:
	$(CONDA_CREATE) python=3.8 pytorch-cpu=1.9.1
	touch $@

.venv-pocl/.ready:
	$(CONDA_CREATE) pocl-cpu
	touch $@

# A Windows Python with whynan's dependencies. The tests install whynan itself, so that it is never stale.
WINE_PIP = $(BIN)/python -m pip install -q --no-compile --upgrade --target $(@D)/python/Lib/site-packages \
	--platform win_amd64 --python-version 3.11 --only-binary :all:

.venv-wine/.ready: pyproject.toml | .venv/.dev
	command -v wine || { apt-get update -qq && apt-get install -y -qq --no-install-recommends wine wine64; }
	rm -rf $(@D)
	CONDA_OVERRIDE_WIN=10 flock Makefile micromamba create -q -y -p $(abspath $(@D))/python -c conda-forge --platform win-64 python=3.11
# micromamba puts pip in lib/, as for Linux, and that would hide Lib/ from a Windows program.
	rm -rf $(@D)/python/lib
# pip reads the markers of this system: it would fetch PyTorch's CUDA libraries for Linux, and leave out colorama.
	$(WINE_PIP) --no-deps torch==2.8.0
# Newer Typers load pydantic, which needs a library that Wine 8 lacks.
	$(WINE_PIP) filelock fsspec networkx sympy typing-extensions colorama pip 'typer==0.16.*' .
	touch $@

.PRECIOUS: .venv-3.%/.ready
