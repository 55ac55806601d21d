# Each target first makes .venv and installs what it needs. Pass options on with ARGS="...".
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
unexport PYTHONDONTWRITEBYTECODE  # or each process would compile PyTorch and Numba from source again

.PHONY: test demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

demo: .venv/installed-demo
	$(BIN)/python examples/deformable_resnet.py $(ARGS)
	$(BIN)/python examples/install.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp for each extra of pyproject.toml. Most installed modules are never imported, so none is compiled ahead.
.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check --no-compile --editable '.[$*]'
	touch $@
