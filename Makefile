PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: setup demo test lint bench clean

setup: $(READY)

# The pinned torch comes first, so that the package's loose bound is already met.
$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

demo: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" sh examples/demo.sh

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy numdiff
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m pip install --quiet polygraphy
	$(BIN)/python -m benchmarks.speed

clean:
	rm -rf $(VENV) build dist
