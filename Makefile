PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
DEMO_READY := $(VENV)/.demo-ready

# The environments of the two targets that CI leaves out, since each downloads several GB. An existing one is reused.
OLDEST_VENV ?= build/oldest
NEWEST_VENV ?= build/newest
LOWER_BOUNDS = $(shell sed -nE '/^dependencies/,/^\[project.scripts/s/.*"([a-z0-9_-]+)>=([0-9.]*[0-9]).*/\1==\2/p' pyproject.toml)
TEST_TOOLS := pytest pytest-xdist hypothesis jsonschema junitparser markdown-it-py ml_dtypes
# The tests that reach the private names in numdiff/compat/, and those that reach each other dependency.
TORCH_TESTS ?= tests/compat tests/capture/hooks tests/capture/worker tests/capture/case tests/capture/test_*.py tests/recording \
	tests/collecting
BOUNDS_TESTS ?= tests/api tests/cli tests/report tests/capture/case/test_stored_tensors.py tests/measure/cpu \
	tests/snapshot/test_*.py tests/cluster tests/test_pytest_plugin.py

.PHONY: setup demo test test-slow test-torch-versions test-lower-bounds setup-oldest setup-newest lint bench clean

setup: $(READY)

# The package and Triton, at the pinned versions, without the tools for development.
$(DEMO_READY): pyproject.toml requirements-demo.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-demo.txt --editable .
	touch $@

$(READY): $(DEMO_READY) requirements-dev.txt
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@

demo: $(DEMO_READY)
	PATH="$(abspath $(BIN)):$$PATH" sh examples/demo.sh

PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadfile

test: $(READY)
	$(PYTEST) -m 'not slow'

test-slow: $(READY)
	$(PYTEST) -m slow

setup-oldest:
	test -d $(OLDEST_VENV) || $(PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python -m pip install --quiet $(LOWER_BOUNDS) $(TEST_TOOLS) --editable .

setup-newest:
	test -d $(NEWEST_VENV) || $(PYTHON) -m venv $(NEWEST_VENV)
	$(NEWEST_VENV)/bin/python -m pip install --quiet --upgrade torch $(TEST_TOOLS) --editable '.[ray]'

test-torch-versions: setup-oldest setup-newest
	status=0; for venv in $(OLDEST_VENV) $(NEWEST_VENV); do \
		OMP_NUM_THREADS=1 $$venv/bin/python -m pytest --quiet $(TORCH_TESTS) || status=1; \
	done; exit $$status

test-lower-bounds: setup-oldest
	OMP_NUM_THREADS=1 $(OLDEST_VENV)/bin/python -m pytest --quiet $(BOUNDS_TESTS)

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
