PYTHON ?= python3
VENV ?= .venv
# DALI's build must suit the NVIDIA driver: cuda12 or cuda13. Either one decodes on a CPU.
CUDA ?= cuda13
JSON ?= gpu-check.json
HOST_PYTHON ?= 3.12
HOST_WHEELS := --only-binary :all: --python-version $(HOST_PYTHON) --platform manylinux2014_x86_64
BIN := $(VENV)/bin
MINIO := $(abspath $(VENV))/minio/bin

.PHONY: install minio fiftyone demo test lint lint-deploy gpu-check gpu-wheels speed-docs docs reference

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

# The tests open an export with it. It needs a MongoDB, which conda-forge has.
$(VENV)/fiftyone/bin/fiftyone: | install
	$(PYTHON) -m venv $(VENV)/fiftyone
	$(VENV)/fiftyone/bin/pip install fiftyone

fiftyone: $(VENV)/fiftyone/bin/fiftyone
	test -x $(VENV)/mongodb/bin/mongod || \
		micromamba create --yes --quiet --prefix $(abspath $(VENV))/mongodb --channel conda-forge mongodb

# The tests of leases and of separate hosts use a `minio` on the PATH, and skip without one.
minio: $(MINIO)/minio

$(MINIO)/minio: | install
	micromamba create --yes --quiet --prefix $(dir $(MINIO)) --channel conda-forge minio-server

# The tests start hundreds of Pythons, which should not each compile the source.
test: install $(VENV)/img2dataset/bin/img2dataset
	env -u PYTHONDONTWRITEBYTECODE OMP_NUM_THREADS=1 PATH="$$PATH:$(MINIO)" \
		PYTHONPATH=$(CURDIR)/tests/support/site \
		$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# It installs nothing. -P keeps the checkout's root off sys.path.
gpu-check:
	PYTHONPATH=$(CURDIR)/src $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -P \
		-m weakshot.benchmarks.gpu_check.main tests $(JSON) \
		$(WHEELS:%=--wheels=%) $(TASK:%=--task=%) $(if $(REHEARSE),--rehearse --seconds=3600)

# What a run needs besides torch, timm and the like, for a GPU host that has no network.
gpu-wheels:
	$(PYTHON) -m pip download --dest wheels $(HOST_WHEELS) pydantic braceexpand protobuf absl-py
	$(PYTHON) -m pip download --dest wheels $(HOST_WHEELS) --no-deps tensorboard

speed-docs: install
	$(BIN)/python -P -m weakshot.benchmarks.harness.publish benchmarks/results docs/figures.md

# The site goes to site/. A broken link, or a page that the navigation lacks, fails the build.
docs: install
	$(BIN)/python -P -m mkdocs build --strict

reference: install
	$(BIN)/python -P docs/build_reference.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

lint-deploy:
	hadolint docs/deploy/Dockerfile
	shellcheck docs/deploy/weakshot.sbatch
	yamllint --strict -d '{extends: default, rules: {line-length: {max: 100}}}' docs/deploy
