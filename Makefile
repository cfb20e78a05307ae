PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export COMMSAN_CACHE := $(CURDIR)/.native-cache
CPP := src/commsan/recorder/native/cpp
PLUGIN := src/commsan/recorder/nccl/c
INCLUDES := import sysconfig as s; print("-isystem", s.get_path("include"), "-isystem", s.get_path("platlib") + "/torch/include")

.PHONY: demo native test test-slow test-sanitizers lint frameworks test-frameworks single-file

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# Both commands find an error, and so exit with 1.
demo: .venv/installed
	$(BIN)/commsan diagnose examples/failed-job; test $$? -eq 1
	OMP_NUM_THREADS=1 $(BIN)/commsan run -- \
		$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/pipeline.py; \
		test $$? -eq 1

# Without a compiler this fails, and the tests use the Python recorder.
native: .venv/installed
	-$(BIN)/commsan build

test: native
	$(BIN)/pytest -n 4 --dist loadgroup -m 'not slow and not frameworks' $(ARGS)

test-slow: native .frameworks/megatron-0.12/installed .frameworks/nccl/installed
	$(BIN)/pytest -n 4 --dist loadgroup -m 'slow and not frameworks' $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)/* $(PLUGIN)/* $$(find tests/support/real_nccl -name "*.[ch]")
	$(BIN)/clang-tidy --quiet $(CPP)/module.cpp -- -std=c++20 -Wall $$($(BIN)/python -c '$(INCLUDES)')
	$(BIN)/clang-tidy --quiet --config-file .clang-tidy-c $(PLUGIN)/plugin.c -- -std=gnu11 -Wall

# The file's name keeps it out of the other targets.
test-sanitizers: .venv/installed
	$(BIN)/pytest tests/recorder/differential/sanitizers.py $(ARGS)

frameworks: $(patsubst tests/run/frameworks/requirements/%.txt,.frameworks/%/installed,$(wildcard tests/run/frameworks/requirements/*.txt))

test-frameworks: native frameworks
	$(BIN)/pytest -m frameworks $(ARGS)

# Each has an environment of its own, which borrows torch and commsan from .venv.
.frameworks/%/installed: tests/run/frameworks/requirements/%.txt | .venv/installed
	$(BIN)/python tools/make_environment.py $(@D) $<
	touch $@

single-file: .venv/installed
	$(BIN)/python tools/build_single_file.py $(ARGS)
