# Proves the floors of pyproject.toml: the tests, in an environment that holds exactly those versions.

.PHONY: test-oldest
test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/python -m pytest -q -n 2 --dist worksteal

.venv-oldest/.installed: tests/oldest/requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --requirement $< --editable .
	touch $@
