# Proves `meshwright launch` with the real frameworks. Paddle and MindSpore get environments of their own.

.PHONY: test-frameworks
test-frameworks: setup .venv-paddle/.installed .venv-mindspore/.installed
	$(VENV)/bin/python -m pytest tests/frameworks/check_all_reduce.py

.venv-%/.installed: tests/frameworks/%.txt | setup
	$(VENV)/bin/python -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --requirement $<
	touch $@

# Proves checkpoints with the real low-bit optimizers. They stay out of .venv, where PEFT would import them.
.PHONY: test-optimizers
test-optimizers: setup .venv-optimizers/.installed
	PYTHONPATH=.venv-optimizers $(VENV)/bin/python -m pytest tests/training/check_low_bit_optimizers.py

.venv-optimizers/.installed: tests/training/optimizers.txt | setup
	$(VENV)/bin/pip install --quiet --no-deps --upgrade --target .venv-optimizers --requirement $<
	touch $@

# `make test` scores the server with the real lm-eval. It stays out of .venv, with whose packages it disagrees.
.venv-lm-eval/.installed: tests/serving/lm_eval.txt | setup
	$(VENV)/bin/pip install --quiet --no-deps --upgrade --target .venv-lm-eval --requirement $<
	touch $@

# Rewrites the quantized checkpoints that the tests read. Only this needs the libraries that define the formats.
.PHONY: quantized-fixtures
quantized-fixtures: setup .venv-quantizers/.installed
	OMP_NUM_THREADS=1 PYTHONPATH=.venv-quantizers $(VENV)/bin/python tests/quantization/fixtures/make_fixtures.py

.venv-quantizers/.installed: tests/quantization/fixtures/libraries.txt | setup
	$(VENV)/bin/pip install --quiet --no-deps --upgrade --target .venv-quantizers --requirement $<
	touch $@
