# Each target makes its own virtual environment. `make test TORCH=2.11.0` takes another torch.
PYTHON ?= python3
TORCH ?= 2.13.0

DEMO := .venv-demo-$(TORCH)
DEV := .venv-dev-$(TORCH)

.PHONY: demo test lint clean

demo: $(DEMO)/ready
	$(DEMO)/bin/python -m stagewise.cli.demo

test: $(DEV)/ready
	$(DEV)/bin/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(DEV)/ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

clean:
	rm -rf .venv-* build dist

$(DEV)/ready: EXTRAS := [dev]
$(DEMO)/ready $(DEV)/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==$(TORCH)
	$(@D)/bin/pip install --quiet --editable '.$(EXTRAS)'
	touch $@
