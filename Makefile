MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILT_FROM := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

.PHONY: serve test lint

serve: $(VENV)/installed
	$(BIN)/firstlight serve $(MODEL) $(FLAGS)

test: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses auto --dist worksteal $(FLAGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(BUILT_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# The development build treats C++ warnings as errors.
$(VENV)/installed-dev: $(BUILT_FROM) | $(BIN)/pip
	CMAKE_ARGS=-DFIRSTLIGHT_STRICT=ON $(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/installed
