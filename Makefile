PYTHON ?= python3
TEST := .venv-test/bin
VISION := .venv-vision/bin
LATEST := .venv-latest/bin
BENCH := .venv-bench/bin
# Pytest would rewrite the assertions of each package that has a plugin, as huggingface_hub has. They then name a function
# that changes in each test, so that we read every model's code again.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD := 1
# The workers share the cores, where OpenMP's spinning threads made some tests three times slower. Benchmarks keep the default.
test test-more test-latest test-platforms test-python gpu-tests: export OMP_WAIT_POLICY := passive
WORKERS := -p xdist -p hypothesispytest -n auto --maxprocesses 12 --dist worksteal
# The warnings are those of other libraries. One of ours fails the test that gives it.
QUIET := -q --disable-warnings
KERNEL_TESTS := -m kernels $(addprefix tests/,compat core gpu numpy ops portable torch/test_branches.py torch/test_family.py \
	torch/fusion torch/keyed torch/operations torch/runtime/test_distributed.py)
# These need only the packages in requirements/platforms.txt.
PATCH_TESTS := tests/cpu $(addprefix tests/torch/,code fusion keyed patch probe sampling sites skipping)
# These lean on torch's own workings, and so are repeated on a second release.
TORCH_TESTS := $(PATCH_TESTS) tests/gpu/test_launch.py tests/package/test_docs.py \
	$(addprefix tests/torch/,runtime stored test_install.py test_internals.py trainers/test_libraries.py)
ON_PLATFORM := -m pytest $(QUIET) -p no:cacheprovider
NEWEST_PYTHON ?= cp315
LAUNCH_TEST := tests/gpu/test_launch.py::test_every_call_reaches_the_driver
AVX2 := NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma,+f16c
# With this name and AVX-512, it compiles the code that only Zen 4 gets.
OLDEST_NUMBA := PYTHONPATH=build/oldest-numba NUMBA_CPU_NAME=znver3
# To keep CI under 40 minutes on two cores, `make test-more` repeats only some cases of each test. `make test-all` runs all.
one-in = $(if $(ALL),,--one-in $(1))
GPU_DEVICE ?= cuda
GPU_OUTPUT ?= build

# The environments are installed without bytecode, so that only the modules in use are compiled, once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-more test-all test-latest test-platforms test-windows test-arm test-python neon lint demo bench soak gpu gpu-tests gpu-bench gpu-sweep gpu-rehearsal

test: lint
	$(TEST)/pytest $(QUIET) $(WORKERS) -m "not (heavy or slow or vision)"

test-more:
	$(MAKE) --jobs 2 .venv-vision/ready build/oldest-triton/ready build/oldest-numba/ready build/oldest-trainers/ready
	$(TEST)/pytest $(QUIET) $(WORKERS) -m "$(if $(ALL),(heavy or slow),heavy and not slow) and not vision"
	PYTHONPATH=build/oldest-triton $(TEST)/pytest $(QUIET) $(LAUNCH_TEST) & oldest=$$!; \
		$(VISION)/pytest $(QUIET) $(WORKERS) $(call one-in,16) $(TORCH_TESTS) --deselect $(LAUNCH_TEST) \
		--ignore tests/torch/runtime/test_distributed.py && wait $$oldest
	PYTHONPATH=build/oldest-trainers $(TEST)/pytest $(QUIET) $(WORKERS) $(call one-in,2) \
		tests/torch/trainers/test_set_ups.py::test_with_the_trainer_alone
	NUMBA_CPU_NAME=generic $(TEST)/pytest $(QUIET) $(WORKERS) $(call one-in,8) $(KERNEL_TESTS)
ifeq ($(shell uname -m),x86_64)
	$(OLDEST_NUMBA) $(TEST)/pytest $(QUIET) $(WORKERS) $(call one-in,8) -m kernels tests/core tests/torch/operations/test_attention.py
endif
# Without AVX-512, the first run was of the AVX2 build already.
ifneq ($(shell grep -m1 -o avx512f /proc/cpuinfo),)
	$(AVX2) $(TEST)/pytest $(QUIET) $(WORKERS) $(call one-in,4) $(KERNEL_TESTS)
endif
	MASKLESS_TEST_DEVICE=other $(TEST)/pytest $(QUIET) $(WORKERS) $(call one-in,4) $(KERNEL_TESTS)
	PYTEST_ADDOPTS="$(call one-in,4)" $(MAKE) gpu-rehearsal

test-all: test
	$(MAKE) test-more ALL=1

# Nothing is pinned here: this is what a new user gets.
test-latest:
	$(PYTHON) -m venv --clear .venv-latest
	$(LATEST)/pip install -q --no-compile -r requirements/tools.txt monai timm torchao triton -e ".[gpu]"
	$(LATEST)/pip list | grep -iE "^(torch|triton|transformers|numba) "
	$(LATEST)/pytest -q $(WORKERS)

test-windows test-arm: test-%: build/%/python
	$< $(ON_PLATFORM) $(KERNEL_TESTS)
	$< $(ON_PLATFORM) -m "not (kernels or heavy or slow or vision)" $(PATCH_TESTS)

test-python: build/$(NEWEST_PYTHON)/python
	$< $(ON_PLATFORM) $(WORKERS) $(KERNEL_TESTS)
	$< $(ON_PLATFORM) $(WORKERS) -m "not (kernels or heavy or slow or vision)" $(PATCH_TESTS)

test-platforms:
	$(MAKE) --jobs 2 build/arm-numpy/python build/$(NEWEST_PYTHON)/python
	build/arm-numpy/python $(ON_PLATFORM) --noconftest tests/numpy/test_numpy_alone.py & arm=$$!; \
		build/$(NEWEST_PYTHON)/python $(ON_PLATFORM) $(WORKERS) $(call one-in,16) -m "not (kernels or heavy or slow or vision)" \
		$(PATCH_TESTS) && wait $$arm

neon: .venv-test/ready build/llvm/bin/llvm-mca
	$(TEST)/python benchmarks/neon.py build/llvm/bin/llvm-mca --write

lint: .venv-test/ready
	$(TEST)/ruff check .
	$(TEST)/ruff format --check .
	$(TEST)/mypy
	$(TEST)/lint-imports

demo: .venv-demo/ready
	.venv-demo/bin/python examples/simcse.py $(TEXT)

# `make bench SUITES="elementwise models"` repeats only those.
bench: .venv-bench/ready
	$(BENCH)/python benchmarks/run.py $(SUITES)

soak: .venv-bench/ready
	PYTHONPATH=tests/helpers $(BENCH)/python benchmarks/soak.py

# For a machine with no network: these use $(PYTHON) and its packages as they are. Failed tests do not stop the benchmark.
gpu:
	$(MAKE) --keep-going gpu-tests gpu-bench

gpu-tests:
	PYTHONPATH=src MASKLESS_TEST_DEVICE=$(GPU_DEVICE) $(PYTHON) -m pytest $(QUIET) $(WORKERS) $(KERNEL_TESTS)

gpu-bench:
	PYTHONPATH=src $(PYTHON) benchmarks/gpu.py $(GPU_DEVICE) $(GPU_OUTPUT)/gpu-results.md

gpu-sweep:
	PYTHONPATH=src $(PYTHON) benchmarks/gpu.py $(GPU_DEVICE) $(GPU_OUTPUT)/gpu-sweep.md --sweep

# The same under Triton's interpreter, whose timings mean nothing.
gpu-rehearsal: .venv-test/ready
	MASKLESS_BACKEND=triton TRITON_INTERPRET=1 $(MAKE) gpu gpu-sweep PYTHON=$(TEST)/python GPU_DEVICE=cpu GPU_OUTPUT=build/rehearsal

build/oldest-%/ready: requirements/oldest-%.txt .venv-test/ready
	$(TEST)/pip install -q --no-compile --no-deps --upgrade --target $(@D) -r $<
	touch $@

build/windows/python build/arm/python: build/%/python: platforms/%.sh platforms/common.sh requirements/platforms.txt
	PYTHON=$(PYTHON) $< $(@D)

build/arm-numpy/python: platforms/arm.sh platforms/common.sh
	PYTHON=$(PYTHON) $< $(@D) ml_dtypes numba pytest tqdm

build/cp%/python: platforms/python.sh platforms/common.sh requirements/platforms.txt requirements/newest-python.txt
	$< $(@D) cp$*

build/llvm/bin/llvm-mca:
	micromamba create -q -y -p $(CURDIR)/build/llvm -c conda-forge llvm-tools=22

.PRECIOUS: .venv-%/ready
.venv-%/ready: $(wildcard requirements/*.txt) pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install -q --no-compile -c requirements/constraints.txt -r requirements/$*.txt -e .
	$(if $(filter test,$*),.venv-$*/bin/pip install -q --no-compile --no-deps -r requirements/triton.txt)
	touch $@
