# Each target sets up what it needs in $(VENV). Choose another Python or folder like so:
#   make test PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal
NATIVE := $(wildcard mtt/kernels/native/*)

.PHONY: demo test test-docs lint bench experiments theorem sequences tables notebooks clean

demo: $(VENV)/.core
	$(BIN)/mtt demo

test: $(VENV)/.test
	$(PYTEST) -m "not slow" $(ARGS)

test-docs: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" $(PYTEST) --optimise --nbmake README.md docs notebooks

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/mtt info
	$(BIN)/python experiments/bench_attention.py
	$(BIN)/python experiments/bench_step.py
	$(BIN)/python experiments/bench_scaling.py
	$(BIN)/python experiments/bench_transport.py
	$(BIN)/python experiments/bench_generation.py
	$(BIN)/python experiments/bench_tables.py
	$(BIN)/python experiments/bench_devices.py

experiments: $(VENV)/.core
	$(BIN)/python experiments/functionals.py

theorem: $(VENV)/.core
	$(BIN)/python experiments/theorem.py
	$(BIN)/python experiments/integrals.py
	$(BIN)/python experiments/algebra.py

sequences: $(VENV)/.core
	$(BIN)/python experiments/reversal.py
	$(BIN)/python experiments/characters.py

tables: $(VENV)/.core
	$(BIN)/python experiments/tables.py $(ARGS)

notebooks: $(VENV)/.notebooks
	$(BIN)/jupyter lab notebooks

clean:
	rm -rf $(VENV) build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each set of extras. A change to the C++ builds the kernel again.
$(VENV)/.core $(VENV)/.test $(VENV)/.lint $(VENV)/.bench $(VENV)/.notebooks: \
$(VENV)/.%: pyproject.toml $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(if $(CONSTRAINTS),--constraint $(CONSTRAINTS)) \
		--editable '.$(if $(filter-out core,$*),[$*])'
	touch $@
