# Tries every architecture of transformers, and the best-known ones of diffusers and timm, and writes the
# table in docs/reference/models.md. It continues from the results in ROWS, so delete that file to start again.
ROWS ?= build/sweep.jsonl
SWEEP := -m tests.sweep $(ROWS)

.PHONY: sweep
sweep: setup .venv-sweep/.installed
	$(BIN)/python $(SWEEP) --library transformers --library diffusers
	.venv-sweep/bin/python $(SWEEP) --library transformers --library timm --again "not built"
	$(BIN)/python $(SWEEP) --table docs/reference/models.md

.PHONY: sweep-serving
sweep-serving: setup
	$(PYTEST) tests/serving/check_architectures.py

.venv-sweep/.installed: tests/sweep/requirements.txt pyproject.toml | setup
	$(BIN)/python -m venv .venv-sweep
	.venv-sweep/bin/pip install --quiet --requirement $< --editable .
	touch $@
