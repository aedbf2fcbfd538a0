PYTHON ?= python3
VENV ?= .venv
# XLA's GPU compiler has an environment of its own: 1.5 GB, and a fixed version of JAX.
H100 = JAX_PLATFORMS=cpu .venv-h100/bin/python
# huggingface_hub raises OverflowError if the environment sets a very large timeout.
DOWNLOAD = HF_HUB_ETAG_TIMEOUT=300
PARALLEL = -n auto --maxprocesses 8 --dist worksteal
PYTEST = $(VENV)/bin/python -m pytest $(PARALLEL)

.PHONY: demo finetune test test-slow test-optimized test-examples test-h100 bench bench-h100 gpu-report lint docs

demo: $(VENV)/.examples
	$(VENV)/bin/python examples/train_lm.py $(ARGS)

finetune: $(VENV)/.examples
	$(DOWNLOAD) $(VENV)/bin/python examples/finetune_gpt2.py $(ARGS)

# These four targets partition the tests.
test: $(VENV)/.test
	$(PYTEST) --fast-compile -m "not (slow or optimized or examples)" $(ARGS)

test-slow: $(VENV)/.test
	$(PYTEST) --fast-compile -m "slow and not (optimized or examples)" $(ARGS)

test-optimized: $(VENV)/.test
	$(PYTEST) -m "optimized and not examples" $(ARGS)

test-examples: $(VENV)/.test
	$(DOWNLOAD) DOWNLOAD_MODELS=1 $(PYTEST) -m examples $(ARGS)

bench: $(VENV)/.bench
	$(VENV)/bin/python -m benchmarks $(ARGS)

bench-h100:
	$(MAKE) VENV=.venv-h100 .venv-h100/.h100
	$(H100) -m benchmarks.h100 $(ARGS)

test-h100:
	$(MAKE) VENV=.venv-h100 .venv-h100/.h100
	$(H100) -c "import jax_plugins.xla_cuda12"
	$(H100) -m pytest $(PARALLEL) $(wildcard tests/*/test_h100.py) $(ARGS)

# It installs nothing: $(PYTHON) needs optax, and JAX for the GPU.
gpu-report:
	$(PYTHON) -m benchmarks.gpu_report $(ARGS)

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/.docs
	$(VENV)/bin/mkdocs build

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package with the extra of that name.
$(VENV)/.%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
