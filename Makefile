# Each target sets up what it needs in $(VENV). Choose another Python or folder like so:
#   make test PYTHON=python3.13 VENV=.venv-3.13
# For an NVIDIA GPU or a TPU, add DEVICE=cuda or DEVICE=tpu once. The environment keeps it.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet $(if $(CONSTRAINTS),--constraint $(CONSTRAINTS)) --editable
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal
# The demo and the experiments keep their compiled programs here, for the next run.
export JAX_COMPILATION_CACHE_DIR ?= $(abspath $(VENV))/programs
export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS ?= 0
# Otherwise the first of several processes would take most of a GPU's memory.
test test-docs notebooks bench: export XLA_PYTHON_CLIENT_PREALLOCATE ?= false
# XLA compiles more quickly on huge pages. Only glibc reads this.
test test-docs notebooks: export GLIBC_TUNABLES ?= glibc.malloc.hugetlb=1
# Each core already has a worker, and the idle threads of BLAS and OpenMP would spin on it.
test test-docs notebooks: export OMP_NUM_THREADS ?= 1
NATIVE := $(wildcard mtt/kernels/native/*.* mtt/kernels/native/cuda/*)

EXPERIMENTS := functionals context-length weights maximum clustering regression digits depth-as-time gaussian lipschitz sinkhorn causal neural-process darcy-85 particles known-laws swarm-law swarm-forecast lorenz-63 lorenz-96
ON_DATA := ages embedding warm-start darcy density time-courses

.PHONY: demo check-device pack check-all test test-docs lint docs serve-docs bench experiments $(EXPERIMENTS) $(ON_DATA) cells bags \
	pretrain theorem sequences tables robustness notebooks lab clean
.NOTPARALLEL:  # each target uses every core, and some measure time

demo: $(VENV)/.core
	$(BIN)/mtt demo

# A machine with JAX and no network cannot set up $(VENV), so there the clone runs as it is.
check-device:
	@if [ ! -e $(BIN)/python ] && [ -z "$(DEVICE)" ] && $(PYTHON) -c 'import mtt.cli' 2>/dev/null; \
	then $(PYTHON) -m mtt check-device $(ARGS); \
	else $(MAKE) $(VENV)/.core && $(BIN)/mtt check-device $(ARGS); fi

pack:
	.ci/pack $(PYTHON)

test: $(VENV)/.test
	$(PYTEST) -m "not slow" $(ARGS)

test-docs: $(VENV)/.test
	$(PYTEST) mtt
	PATH="$(abspath $(BIN)):$$PATH" $(PYTEST) --optimise README.md docs

check-all:
	.ci/check-all

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

docs serve-docs: export PYTHONPATH := docs
docs: $(VENV)/.docs
	$(BIN)/zensical build --clean --strict
	@echo "Open site/index.html. Search needs a server: make serve-docs"

serve-docs: $(VENV)/.docs
	$(BIN)/zensical serve $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/mtt info
	$(BIN)/python benchmarks/attention.py
	$(BIN)/python benchmarks/step.py
	$(BIN)/python benchmarks/geometric.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/fitting.py
	$(BIN)/python benchmarks/learning.py
	$(BIN)/python benchmarks/waiting.py
	$(BIN)/python benchmarks/million.py
	$(BIN)/python benchmarks/approximations.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/transport.py
	$(BIN)/python benchmarks/exact.py
	$(BIN)/python benchmarks/generation.py
	$(BIN)/python benchmarks/densities.py
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/genes.py
	$(BIN)/python benchmarks/devices.py
	$(BIN)/python benchmarks/gpu.py

experiments: $(EXPERIMENTS) $(if $(DATA),$(ON_DATA))
	$(if $(DATA),,@echo "Left out $(ON_DATA), which need DATA=FOLDER. See docs/experiments.md.")

$(EXPERIMENTS): $(VENV)/.core
	$(BIN)/python experiments/$(subst -,_,$@).py $(ARGS)

cells: $(VENV)/.anndata
$(ON_DATA) cells bags: $(VENV)/.core
	$(BIN)/python experiments/$(subst -,_,$@).py $(if $(DATA),--data "$(DATA)") $(ARGS)

# Memory that glibc has returned would be faulted in again in every step.
pretrain: export GLIBC_TUNABLES ?= glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000:glibc.malloc.arena_max=1:glibc.malloc.hugetlb=1
pretrain: export OMP_NUM_THREADS ?= 1
pretrain: $(VENV)/.core
	$(BIN)/python experiments/pretrain.py $(ARGS)

theorem: $(VENV)/.core
	$(BIN)/python experiments/theorem.py
	$(BIN)/python experiments/integrals.py
	$(BIN)/python experiments/algebra.py

sequences: $(VENV)/.core
	$(BIN)/python experiments/reversal.py
	$(BIN)/python experiments/characters.py

robustness: $(VENV)/.core
	$(BIN)/python experiments/robustness.py $(ARGS)

tables: $(VENV)/.core
	$(BIN)/python experiments/tables.py $(if $(DATA),--data "$(DATA)") $(ARGS)

notebooks: $(VENV)/.test
	$(PYTEST) --nbmake --durations 0 notebooks $(ARGS)

lab: $(VENV)/.notebooks
	$(BIN)/jupyter lab notebooks $(ARGS)

clean:
	rm -rf $(VENV) build dist site .cache .pytest_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each set of extras. A change to the C++ builds the kernel again.
$(VENV)/.core $(VENV)/.anndata $(VENV)/.test $(VENV)/.lint $(VENV)/.docs $(VENV)/.bench $(VENV)/.notebooks: \
$(VENV)/.%: pyproject.toml $(NATIVE) $(if $(DEVICE),$(VENV)/.$(DEVICE)) | $(BIN)/python
	$(INSTALL) '.$(if $(filter-out core,$*),[$*])'
	touch $@

$(VENV)/.cuda $(VENV)/.tpu: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@
