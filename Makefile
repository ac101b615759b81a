# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3

# The extra that fits the NVIDIA driver, or nothing where there is no GPU. CUDA 13 needs
# driver 580 and compute capability 7.5.
CUDA_EXTRA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader \
	2>/dev/null | awk -F, '/^[0-9]/ { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5 ? "cuda13" : "cuda12"); exit }')

# The tests bring CuPy for CUDA 13, which cannot share an environment with CuPy for CUDA 12.
GPU_TEST_EXTRAS := test,cuda13
TEST_EXTRAS := $(if $(filter cuda13,$(CUDA_EXTRA)),$(GPU_TEST_EXTRAS),test)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard jaxfuse/runtime/launcher/*)

.PHONY: demo test test-slow lint clean

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

test: .venv/installed
	XLA_PYTHON_CLIENT_PREALLOCATE=false .venv/bin/python -m pytest -n auto --maxprocesses 8 $(ARGS)

test-slow:
	$(MAKE) test ARGS="-m 'slow or jax_facing and numpy_path' $(ARGS)"

lint: .venv/installed
	.venv/bin/python -m pip install --quiet ruff mypy
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

clean:
	rm -rf .venv .venv-* build dist .mypy_cache .ruff_cache .pytest_cache .hypothesis

.venv-demo/installed: EXTRAS = $(CUDA_EXTRA)
.venv/installed: EXTRAS = $(TEST_EXTRAS)
.venv-demo/installed .venv/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	@echo "Installing jaxfuse and what it needs into $(@D) ..."
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check \
		--editable ".$(if $(EXTRAS),[$(EXTRAS)])"
	touch $@
