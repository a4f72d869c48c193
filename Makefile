PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -rs -n 2 --dist loadfile

.PHONY: demo test test-slow test-pretrained lint bench bench-alerts bench-checks bench-tab gpu

demo: $(VENV)/.runtime
	$(BIN)/lightning-hstats demo

test: $(VENV)/.dev
	$(PYTEST)

test-slow: $(VENV)/.deepspeed $(VENV)/.liger $(VENV)/.quantized $(VENV)/.oldest
	$(PYTEST) -m "slow and not pretrained"

test-pretrained: $(VENV)/.dev
	$(PYTEST) -m pretrained

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.peers
	$(BIN)/python -m benchmarks.cost

bench-alerts: $(VENV)/.peers
	$(BIN)/python -m benchmarks.alerts --peers --pretrained
	$(BIN)/python -m benchmarks.alerts.recovery
	$(BIN)/python -m benchmarks.alerts.findings
	$(BIN)/python -m benchmarks.alerts.verdicts
	$(BIN)/python -m benchmarks.alerts.sources
	$(BIN)/python -m benchmarks.worst_rows

bench-checks: $(VENV)/.dev
	$(BIN)/python -m benchmarks.checks
	$(BIN)/python -m benchmarks.held_out first
	$(BIN)/python -m benchmarks.held_out second

bench-tab: $(VENV)/.peers
	$(BIN)/python -m benchmarks.tab

gpu: $(VENV)/.dev
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m benchmarks.cost gpu

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	$(BIN)/pip install -q -c constraints.txt --no-deps litgpt  # its own pins exclude current transformers
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/pip install -q -c constraints.txt --no-deps triton  # for its interpreter
	touch $@

# Each in a folder of its own, since other libraries change their ways when they find them.
$(VENV)/.deepspeed: $(VENV)/.dev
	$(BIN)/pip install -q wheel einops hjson msgpack py-cpuinfo pydantic
	DS_BUILD_OPS=0 $(BIN)/pip install -q -c constraints.txt --no-build-isolation --no-deps --upgrade --target $(VENV)/deepspeed deepspeed
	touch $@

$(VENV)/.liger: $(VENV)/.dev
	$(BIN)/pip install -q -c constraints.txt --no-deps --upgrade --target $(VENV)/liger liger-kernel
	touch $@

$(VENV)/.quantized: $(VENV)/.dev
	$(BIN)/pip install -q -c constraints.txt --no-deps --upgrade --target $(VENV)/quantized bitsandbytes torchao
	touch $@

$(VENV)/.oldest: tests/oldest.txt $(VENV)/.dev
	rm -rf $(VENV)/oldest
	$(BIN)/pip install -q --no-deps --no-compile --target $(VENV)/oldest -r tests/oldest.txt
	touch $@

$(VENV)/.peers: benchmarks/peers.txt benchmarks/peers-imports.txt $(VENV)/.dev
	$(BIN)/pip install -q -c constraints.txt -r benchmarks/peers-imports.txt
	$(BIN)/pip install -q --no-deps -r benchmarks/peers.txt
	touch $@
