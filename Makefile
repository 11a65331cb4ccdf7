PYTHON ?= python3
VENV ?= .venv
# DALI's build must suit the NVIDIA driver: cuda12 or cuda13. Either one decodes on a CPU.
CUDA ?= cuda13
JSON ?= gpu-check.json
BIN := $(VENV)/bin

.PHONY: install demo test lint lint-deploy gpu-check speed-docs

install: $(VENV)/installed-$(CUDA)

$(VENV)/installed-$(CUDA): pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "weakshot needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable '.[$(CUDA),dev]'
	touch $@

demo: install
	$(BIN)/weakshot demo

# It writes shards for the tests, and needs older libraries than weakshot does.
$(VENV)/img2dataset/bin/img2dataset: | install
	$(PYTHON) -m venv $(VENV)/img2dataset
	$(VENV)/img2dataset/bin/pip install img2dataset

# The tests start about a hundred Pythons, which should not each compile the source.
test: install $(VENV)/img2dataset/bin/img2dataset
	env -u PYTHONDONTWRITEBYTECODE OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# It installs nothing. -P keeps the checkout's root off sys.path.
gpu-check:
	PYTHONPATH=$(CURDIR)/src $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -P \
		-m weakshot.benchmarks.speed.gpu_check tests $(JSON)

speed-docs: install
	$(BIN)/python -P -m weakshot.benchmarks.speed.publish benchmarks/results docs/speed.md

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

lint-deploy:
	hadolint docs/deploy/Dockerfile
	shellcheck docs/deploy/weakshot.sbatch
	yamllint --strict -d '{extends: default, rules: {line-length: {max: 100}}}' docs/deploy
