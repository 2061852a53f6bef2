MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILT_FROM := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
PYTEST := $(BIN)/pytest --numprocesses auto --dist worksteal
# On x86-64, the Arm kernels and older CPUs are tested under emulation.
EMULATION := $(if $(filter x86_64,$(shell uname -m)),qemu-aarch64 qemu-x86_64 aarch64-linux-gnu-g++)

.PHONY: serve test test-all programs lint

serve: $(VENV)/installed
	$(BIN)/firstlight serve $(MODEL) $(FLAGS)

test: $(VENV)/installed-dev
	$(PYTEST) -m "not slow" $(FLAGS)

test-all: programs $(VENV)/installed-slow
	$(PYTEST) $(FLAGS)

# Without these programs their tests would be skipped, and test-all would pass without having run them.
programs:
	@for program in $(EMULATION) chromium; do \
	  command -v $$program >/dev/null || \
	    { echo "$$program is missing: apt-get install qemu-user g++-aarch64-linux-gnu chromium" >&2; exit 1; }; \
	done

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

$(VENV)/installed-slow: $(BUILT_FROM) | $(BIN)/pip
	CMAKE_ARGS=-DFIRSTLIGHT_STRICT=ON $(BIN)/pip install --quiet --editable '.[slow]'
	touch $@ $(VENV)/installed-dev $(VENV)/installed
