BIN := .venv/bin

.PHONY: setup hero test test-long test-quick test-gpu test-wheel lint lock

# The CUDA packages are added where nvidia-smi lists a card. GPU=1 adds them anyway, and GPU=0 declines them.
GPU ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo 1 || echo 0)
ifeq ($(filter 0 1,$(GPU)),)
$(error GPU is "$(GPU)". Give GPU=1 for the CUDA packages, or GPU=0 to do without)
endif

setup: .venv/.ready $(if $(filter 1,$(GPU)),.venv/.cuda)

.venv/.ready: pyproject.toml requirements.lock scripts/setup.sh
	scripts/setup.sh
	touch $@

.venv/.cuda: .venv/.ready infra/requirements.lock
	scripts/setup.sh cuda
	touch $@

hero: setup
	$(BIN)/python experiments/hero_535b.py $(ARGS)

# The long tests run the example scripts and the manual's code, watch live runs in a browser, or take gangs through faults.
# Those of the hero script stay with the suite.
HERO_TESTS := $(patsubst %,tests/experiments/test_%.py,hero_535b golden_keys machines)
EXAMPLE_TESTS := $(filter-out $(HERO_TESTS),$(wildcard tests/experiments/test_*.py)) tests/docs/test_examples.py
LONG_TESTS := $(EXAMPLE_TESTS) $(wildcard tests/browser/test_long_*.py) \
	tests/train/test_cluster.py tests/executor/backends/test_cluster.py tests/infra/test_slurm.py
PYTEST_ON_TWO_CORES := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test: setup
	scripts/chromium.sh
	$(PYTEST_ON_TWO_CORES) $(addprefix --ignore=,$(LONG_TESTS)) $(ARGS)

test-long: setup
	$(PYTEST_ON_TWO_CORES) $(LONG_TESTS) $(ARGS)

test-quick: setup
	$(BIN)/pytest -m "not slow and not optional and not compiler" $(ARGS)

# Compiles the heroes for their GPUs, which needs the CUDA packages (4 GB) and no card.
test-gpu: .venv/.cuda
	$(BIN)/pytest -m compiler $(ARGS)

test-wheel: setup
	scripts/test_wheel.sh $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# After a change to the dependencies in pyproject.toml. Versions that still fit are kept.
lock: setup
	PATH="$$PATH:.tools/bin" uv pip compile pyproject.toml --extra dev --universal --python-version 3.12 \
		--no-header --no-annotate --quiet -o requirements.lock
	PATH="$$PATH:.tools/bin" uv pip compile pyproject.toml --extra gpu --extra gcp --extra embeddings --universal \
		--python-version 3.12 --constraint requirements.lock --no-header --no-annotate --quiet -o infra/requirements.lock
