PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test benchmark

demo: .venv/demo.installed
	$(BIN)/python experiments/movielens.py build/demo
	$(BIN)/jaxmc complete build/demo/ratings.csv --entries userId,movieId,rating \
		--predict build/demo/pairs.csv -o build/demo/predicted.csv
	$(BIN)/python experiments/movielens.py build/demo --score

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist loadfile

benchmark: .venv/test.installed .peers/installed
	$(BIN)/python experiments/benchmark.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

.peers/installed: experiments/peers/install.sh
	PYTHON=$(PYTHON) sh $<
	touch $@
