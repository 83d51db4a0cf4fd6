PYTHON ?= python3
DEMO_OUT ?= demo-out
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all test-gpu parts lint notebooks

demo: .venv/product
	$(BIN)/laggard demo --out $(DEMO_OUT)

test: .venv/dev
	$(PYTEST) $(ARGS)

test-all: export LAGGARD_REAL_DATA ?= $(abspath ../shared/data)
test-all: .venv/dev parts
	$(PYTEST) --may-skip=none $(ARGS)

# It installs nothing, so PYTHON must be one that has torch.
test-gpu:
	PYTHONPATH=src $(PYTHON) -m unittest -v tests/gpu/cuda_paths.py

parts:
	$(PYTHON) -m scripts.parts

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: .venv/notebooks
	$(BIN)/jupyter lab --ip 127.0.0.1 --allow-root notebooks

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) -e .
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) -e '.[dev]'
	touch $@ .venv/product

.venv/notebooks: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) -e '.[notebooks]'
	touch $@ .venv/product

KAFKA_PORT ?= 9092
STACK_DATA ?= .tools/stack
.PHONY: stack kafka-up kafka-down

stack: .venv/product
	$(BIN)/python -m scripts.stack $(STACK_DATA)

kafka-up:
	$(PYTHON) scripts/kafka/broker.py up $(KAFKA_PORT)

kafka-down:
	$(PYTHON) scripts/kafka/broker.py down
