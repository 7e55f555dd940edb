# `demo`, `test`, `lint`, `bench` and `image` each do all of their own set-up on Debian or Ubuntu.

VENV ?= .venv
PYTEST_ARGS ?=
# Test files that run side by side. More than two cores' worth, to fill the time that tests wait.
WORKERS ?= 4
BENCHMARKS ?=
IMAGE ?= faultbox

# Debian packages. With PACKAGE:PROGRAM, the program will do wherever it came from.
DEMO_PACKAGES := gcc:$(firstword $(CC)) libc6-dev libseccomp2
TEST_PACKAGES := $(DEMO_PACKAGES) gh:gh git:git golang-go:go python3-bpfcc \
	curl:curl nginx-light:nginx wrk:wrk \
	openssl:openssl postgresql redis-server:redis-server \
	chromium:chromium strace:strace \
	gcc-aarch64-linux-gnu:aarch64-linux-gnu-gcc libc6-dev-arm64-cross

SHIM := faultbox/linux/faultbox-shim
# The folder is listed too, so that removing a file counts as a change.
SHIM_SOURCES := faultbox/linux/shim $(wildcard faultbox/linux/shim/*.[ch]) scripts/build_shim.py
IN_VENV := PATH="$(abspath $(VENV))/bin:$$PATH"
PIP_INSTALL := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint bench image clean bytecode demo-packages test-packages compose-package
.NOTPARALLEL:

demo: demo-packages $(VENV)/.installed $(SHIM)
	@$(IN_VENV) scripts/demo

test: test-packages compose-package $(VENV)/.installed-dev $(SHIM) bytecode
	$(IN_VENV) python -m pytest --numprocesses $(WORKERS) $(PYTEST_ARGS)

lint: demo-packages $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict
	$(VENV)/bin/mypy --strict --package image.entrypoint
	$(VENV)/bin/lint-imports

bench: test-packages $(VENV)/.installed $(SHIM) bytecode
	$(IN_VENV) python bench $(BENCHMARKS)

image:
	image/build $(IMAGE)

clean:
	rm -rf build dist *.egg-info $(SHIM) .hypothesis .import_linter_cache .mypy_cache \
		.pytest_cache .ruff_cache
	find faultbox image tests -name __pycache__ -prune -exec rm -rf {} +
	if [ -f $(VENV)/pyvenv.cfg ]; then rm -rf $(VENV); fi

# As pip would. With PYTHONDONTWRITEBYTECODE set, each of many starts would otherwise compile it all.
bytecode:
	@$(VENV)/bin/python -m compileall -q faultbox

demo-packages:
	@scripts/install-packages $(DEMO_PACKAGES)

test-packages:
	@scripts/install-packages $(TEST_PACKAGES)

# Docker itself is not installed: without it, the tests of containers skip.
compose-package:
	@if command -v docker >/dev/null && ! docker compose version >/dev/null 2>&1; then \
		scripts/install-packages docker-compose:docker-compose; fi

$(VENV)/bin/pip:
	@scripts/create-venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py | $(VENV)/bin/pip
	$(PIP_INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml setup.py | $(VENV)/bin/pip
	$(PIP_INSTALL) --editable '.[dev]'
	@touch $@ $(VENV)/.installed

$(SHIM): $(SHIM_SOURCES) | $(VENV)/bin/pip
	CC="$(CC)" $(VENV)/bin/python scripts/build_shim.py $@
