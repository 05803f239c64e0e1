PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint

demo: $(VENV)/.product
	$(VENV)/bin/partco fit --config demo.yaml

test: $(VENV)/.tools
	$(VENV)/bin/pytest -n 2 --dist loadfile

lint: $(VENV)/.tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -e .
	touch $@

$(VENV)/.tools: $(VENV)/.product
	$(VENV)/bin/pip install -e '.[test,lint]'
	touch $@
