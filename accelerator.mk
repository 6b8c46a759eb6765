# The cases that need a real accelerator. Such machines often have no network, so this installs nothing.
# It takes the Python that you name, or else the virtual environment's, or else the one on PATH.

ifeq ($(origin PYTHON),file)
ACCELERATOR_PYTHON := $(firstword $(wildcard $(BIN)/python) $(PYTHON))
else
ACCELERATOR_PYTHON := $(PYTHON)
endif

.PHONY: test-accelerator

test-accelerator:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(ACCELERATOR_PYTHON) -m tests.accelerator $(FLAGS)
