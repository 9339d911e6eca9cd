PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# The uv on PATH, or else one that this file installs. The one in .venv may be replaced.
UV := $(or $(filter-out %/.venv/bin/uv,$(shell command -v uv)),.uv/bin/uv)

.PHONY: install tools demo docs lint test test-wheel test-long lock

install: $(READY)

# It runs outside the checkout, where pyenv would fail on a .python-version that it lacks.
.uv/bin/uv:
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet --constraint requirements.lock uv

# uv finds or downloads the Python of .python-version. A .venv of another Python is replaced.
$(READY): requirements.lock pyproject.toml .python-version | $(filter .uv/%,$(UV))
	$(BIN)/python --version 2>/dev/null | grep -qF "Python $$(cat .python-version)." \
		|| { rm -rf .venv && "$(UV)" venv --quiet .venv; }
	"$(UV)" pip sync --python $(BIN)/python --compile-bytecode requirements.lock
	"$(UV)" pip install --python $(BIN)/python --quiet --no-deps --editable .
	$(BIN)/python -m compileall -q src flows
	touch $@

# SeaweedFS as the tests' S3 server, and Docker Compose to check docker/. Needs micromamba.
tools: .tools/bin/weed

.tools/bin/weed:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools" --override-channels \
		--channel conda-forge seaweedfs=4.18 docker-compose

demo: $(READY)
	$(BIN)/oddmill demo

docs: $(READY)
	$(BIN)/python docs/generate_reference.py > docs/reference.md

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Builds the wheel, installs it with its own dependencies, and runs the demo outside the checkout.
test-wheel: $(READY)
	$(BIN)/pytest -m long tests/long/test_install.py -k wheel

test-long: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m long

# Resolves the latest releases. The output has versions and markers only, and no URLs.
lock: | $(filter .uv/%,$(UV))
	"$(UV)" pip compile pyproject.toml --extra dev --universal --upgrade \
		--no-header --no-annotate --quiet --output-file requirements.lock
