# `make run` and `make test` need only Python 3.11 or newer. They set up $(VENV) first.

VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?
PYTEST_ARGS ?=
SLOW ?= slow
PYTHON ?= $(shell sh scripts/newest_python.sh)
export MODEL PROMPT

BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadscope --no-loadscope-reorder
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m 1 '^GPU')
CUDA := $(if $(HAS_GPU),[cuda])

.PHONY: run test test-slow test-all test-kernels test-busy lint bench

run: $(VENV)/.installed
	@$(BIN)/jax-infer generate --chat --temperature 0 -- "$$MODEL" "$$PROMPT"

test: $(VENV)/.installed-test
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

test-all: test test-slow

test-slow: $(VENV)/.installed-test
	$(PYTEST) -m "$(SLOW) and not busy_gpu" $(PYTEST_ARGS)

test-kernels: $(VENV)/.installed-test
	$(PYTEST) -m kernel tests/ops tests/sampling $(PYTEST_ARGS)

test-busy: $(VENV)/.installed-test
	$(BIN)/pytest -m busy_gpu $(PYTEST_ARGS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks.versus_vllm
	$(BIN)/python -m benchmarks.versus_vllm_serve
	$(BIN)/python -m benchmarks.formats
	$(BIN)/python -m benchmarks.quantized
	$(BIN)/python -m benchmarks.fp8_quality
	$(BIN)/python -m benchmarks.agreement
	$(BIN)/python -m benchmarks.smollm2
	$(BIN)/python -m benchmarks.sampling
	$(BIN)/python -m benchmarks.ops
	$(BIN)/python -m benchmarks.rope
	$(BIN)/python -m benchmarks.qwen3
	$(BIN)/python -m benchmarks.mamba2
	$(BIN)/python -m benchmarks.bamba
	$(BIN)/python -m benchmarks.experts
	$(BIN)/python -m benchmarks.large_heads
	$(BIN)/python -m benchmarks.families
	$(BIN)/python -m benchmarks.generate
	$(BIN)/python -m benchmarks.decode
	$(BIN)/python -m benchmarks.warmup
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.speculation
	$(BIN)/python -m benchmarks.rounds
	$(BIN)/python -m benchmarks.report.pages
	$(BIN)/python -m benchmarks.report.plot

$(VENV)/.installed: pyproject.toml
	@test -n "$(PYTHON)" || { echo "jax_infer needs Python 3.11 or newer, with venv" >&2; exit 1; }
	test -x $(BIN)/pip || "$(PYTHON)" -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".$(CUDA)"
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
