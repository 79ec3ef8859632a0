PYTHON ?= python3
BIN := .venv/bin
NEWEST := 3.14
# The tests import a small part of these packages, so compiling them all would waste a minute.
PIP_LIBRARIES := .venv-libraries/bin/pip install --quiet --no-compile
ON_ARM = CC=aarch64-linux-gnu-gcc PYTHONPATH=src qemu-aarch64 -cpu $(1) -L /usr/aarch64-linux-gnu \
	.venv-aarch64/bin/python tests/engine/narrow_products.py

.PHONY: demo test test-newest test-aarch64 test-open-mpi test-libraries test-slow fuzz lint benchmark benchmark-published

demo: .venv/.installed
	$(BIN)/jitloom demo

test: .venv/.installed-dev
	$(BIN)/pytest -n auto

# The converter interprets Python, and the engine counts its references.
test-newest: .venv-newest/.installed
	.venv-newest/bin/python -m pytest -q -n auto --without-torch tests/static tests/engine

# An emulated Python runs what the cross compiler makes. Only the second processor has dot products.
test-aarch64: .venv-aarch64/.installed
	test "$$($(call ON_ARM,cortex-a53))" = "FMA_f32 FMA_f32 FMA_f32 DOT_OF_BYTES"
	test "$$($(call ON_ARM,max))" = "BFDOT FMA_f32 FMA_f32 SDOT"

# The wheel of mpi4py loads either MPI. The jobs have more ranks than some hosts have cores.
test-open-mpi: .venv/.installed-dev .venv-open-mpi/.installed
	JITLOOM_TEST_MPIEXEC="$(CURDIR)/.venv-open-mpi/bin/mpiexec" \
	MPI4PY_LIBMPI="$(CURDIR)/.venv-open-mpi/lib/libmpi.so" \
	$(BIN)/pytest -q tests/distributed -k "not test_alone and not emulated and not cnn" $(OPTIONS)

# The first run is on PyTorch, and records what the second, on jitloom, must give.
test-libraries: .venv-libraries/.installed
	.venv-libraries/bin/python -m pytest -q tests/libraries --record $(OPTIONS)
	.venv-libraries/bin/python -m pytest -q tests/libraries $(OPTIONS)

test-slow: .venv/.installed-dev
	$(BIN)/pytest --slow -m slow
	JITLOOM_FUZZ_ROUNDS=5000 $(BIN)/pytest -n auto -k "mutated or what_they_do_in_c"

fuzz: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m fuzzing $(OPTIONS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.installed
	$(BIN)/pip install --quiet --editable ".[benchmark]"
	$(BIN)/python -m benchmarks

# llama.cpp is built for this host. OpenVINO would bring its telemetry package.
benchmark-published: .venv-libraries/.installed
	$(PIP_LIBRARIES) --editable ".[benchmark,gguf]" onnxscript llama-cpp-python
	$(PIP_LIBRARIES) --no-deps openvino
	.venv-libraries/bin/python -m benchmarks.published $(OPTIONS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@$(BIN)/python -m compileall -q src
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	@$(BIN)/python -m compileall -q src
	@touch $@ .venv/.installed

.venv-newest/.installed: pyproject.toml Makefile
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-newest" --override-channels \
		--channel conda-forge python=$(NEWEST) pip
	.venv-newest/bin/python -m pip install --quiet --editable . pytest pytest-xdist
	@touch $@

# It also needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
.venv-aarch64/.installed: | $(BIN)/pip
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-aarch64" --override-channels \
		--channel conda-forge --platform linux-aarch64 python=3.12
	$(BIN)/pip install --quiet --no-compile --target .venv-aarch64/lib/python3.12/site-packages \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --python-version 3.12 \
		--only-binary :all: numpy ml_dtypes threadpoolctl tqdm
	@touch $@

.venv-open-mpi/.installed:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-open-mpi" --override-channels \
		--channel conda-forge "openmpi=5"
	@touch $@

.venv-libraries/.installed: pyproject.toml $(wildcard tests/libraries/requirements*.txt)
	$(PYTHON) -m venv .venv-libraries
	$(PIP_LIBRARIES) torch==2.13.0
	$(PIP_LIBRARIES) --editable . -r tests/libraries/requirements.txt
	$(PIP_LIBRARIES) --no-deps -r tests/libraries/requirements-no-deps.txt
	@touch $@
