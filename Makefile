PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Container images often set this, and then every process would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal
# From capture to a trained model, on ranks that are threads.
QUICK := tests/sharding tests/planning tests/capture/test_traps.py tests/runtime/test_parallelize.py \
	tests/training/test_strategies.py tests/support tests/test_torch_compat.py

.PHONY: demo test test-quick test-all lint bench setup

demo: setup
	$(BIN)/meshwright generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Why is the sky blue?" -n 2

test: setup .venv-lm-eval/.installed
	$(PYTEST) -m "not exhaustive"

test-quick: setup
	$(PYTEST) -m "not exhaustive" $(QUICK)

test-all: setup .venv-lm-eval/.installed
	$(PYTEST)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup .venv-llama/.installed .venv-llama/bin/llama-server
	$(BIN)/python benchmarks/run_all.py $(ONLY)

# Built for this processor, which takes some minutes. A ready-made build would be no fair peer.
.venv-llama/.installed: benchmarks/llama_cpp/requirements.txt
	$(PYTHON) -m venv .venv-llama
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" .venv-llama/bin/pip install --quiet --no-cache-dir \
		--no-binary llama-cpp-python --requirement $<
	touch $@

.venv-llama/bin/llama-server: .venv-llama/.installed
	benchmarks/llama_cpp/build_server.sh .venv-llama

setup: $(VENV)/.installed

$(VENV)/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

include frameworks.mk accelerator.mk oldest.mk sweep.mk
