PYTHON ?= python3
# The variable lets pyenv's shims find that version, and does nothing without pyenv.
PYTHON_colab ?= PYENV_VERSION=3.13 python3.13
PYTHON_newest ?= PYENV_VERSION=3.12 python3.12
# Colab's JAX, and the oldest that jaxmc supports, which Colab's users can still pin.
JAX_colab := 0.11.1
JAX_oldest := 0.7.2
# What test-versions runs, and where.
TESTS ?= tests
VERSIONS ?= oldest colab newest lowest

BIN := .venv/bin
UV := $(BIN)/uv
# As pip does. Where Python may not write bytecode, every import is otherwise parsed anew.
export UV_COMPILE_BYTECODE := 1
PYTEST := pytest -q -n 2 --dist worksteal
EXECUTE := python .ci/notebooks.py

.PHONY: demo test test-slow notebooks wheel matrix matrix-tests test-versions gpu-check benchmark reference

demo: .venv/demo.installed
	$(BIN)/python experiments/movielens.py build/demo
	$(BIN)/jaxmc complete build/demo/ratings.csv --entries userId,movieId,rating \
		--predict build/demo/pairs.csv -o build/demo/predicted.csv
	$(BIN)/python experiments/movielens.py build/demo --score

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/$(PYTEST) -m "not slow"

test-slow: .venv/test.installed
	$(BIN)/$(PYTEST) -m slow

notebooks: .venv/test.installed
	$(BIN)/$(EXECUTE) build/notebooks

wheel: $(UV)
	PYTHON=$(PYTHON) sh .ci/wheel.sh

matrix: test-versions .venvs/colab/installed
	.venvs/colab/bin/$(EXECUTE) build/colab

test-versions matrix-tests: $(VERSIONS:%=.venvs/%/installed)
	for name in $(VERSIONS); do .venvs/$$name/bin/$(PYTEST) $(TESTS) || exit; done

gpu-check: .venvs/device/installed
	.venvs/device/bin/python experiments/device_check.py build/device-check.md

benchmark: .venv/test.installed .peers/installed
	$(BIN)/python experiments/benchmark.py

reference: .venv/test.installed
	$(BIN)/python docs/reference.py

# uv installs in seconds what takes pip minutes.
$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/%.installed: pyproject.toml | $(UV)
	$(UV) pip install --quiet --python .venv --editable ".[$*]"
	touch $@

# Colab's packages go in first. Installing jaxmc must leave each of them as it is.
.venvs/colab/installed .venvs/oldest/installed: pyproject.toml .ci/colab.txt | $(UV)
	$(PYTHON_colab) -m venv --clear --without-pip $(@D)
	$(UV) pip install --quiet --python $(@D) --requirement .ci/colab.txt \
		jax==$(JAX_$(notdir $(@D))) jaxlib==$(JAX_$(notdir $(@D)))
	$(UV) pip freeze --quiet --python $(@D) > $(@D)/before.txt
	$(UV) pip install --quiet --python $(@D) --editable ".[all]"
	! $(UV) pip freeze --quiet --python $(@D) | grep -vxFf - $(@D)/before.txt
	$(UV) pip install --quiet --python $(@D) --constraint $(@D)/before.txt \
		--editable ".[test]"
	touch $@

.venvs/newest/installed: pyproject.toml | $(UV)
	$(PYTHON_newest) -m venv --clear --without-pip $(@D)
	$(UV) pip install --quiet --python $(@D) --editable ".[test]"
	touch $@

# The lowest version that pyproject.toml allows of each dependency.
.venvs/lowest/installed: pyproject.toml | $(UV)
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(UV) pip compile --quiet --python $(@D) --resolution lowest-direct --extra all \
		--no-deps pyproject.toml > $(@D)/lowest.txt
	$(UV) pip install --quiet --python $(@D) --constraint $(@D)/lowest.txt \
		--editable ".[test]"
	touch $@

# It sees the packages of $(PYTHON), and so the JAX that is set up for the accelerator.
.venvs/device/installed: pyproject.toml
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(PYTHON) -c 'import sys; print(*(x for x in sys.path if x.endswith("-packages")), sep="\n")' \
		> "$$(echo $(@D)/lib/*/site-packages)/outer.pth"
	$(@D)/bin/python -m pip install --quiet --editable ".[test]"
	touch $@

.peers/installed: experiments/peers/install.sh
	PYTHON=$(PYTHON) sh $<
	touch $@
