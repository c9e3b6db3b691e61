# Shortcuts over CMake, which also works by itself.
#
#   make         build build/nybble, and whatever CMAKE_OPTIONS add
#   make demo    install what is missing, build for this machine, and multiply a layer of a real model's size
#   make wheel   build dist/, with one wheel for every Python and GPU; needs micromamba
#   make test    install what is missing, build, and run the tests: test-cpp and test-python
#   make test-architectures    quantize, load and save a tiny model of every architecture in transformers
#   make test-install      install the Python package in each way, and use it
#   make test-producers    compare the readers with the Python packages that write the formats; installs gigabytes
#   make test-llama LLAMA=FOLDER    test the backend with the llama.cpp that is built in FOLDER/build
#   make test-vllm         test the plug-in with vLLM's own classes; installs gigabytes
#   make test-arm          cross-compile for 64-bit Arm, and run the conformance suite under qemu-user
#   make test-races        run the tests that use threads under ThreadSanitizer
#   make test-oclgrind     run the OpenCL kernels in a simulator that finds races and bad accesses
#   make clean

BUILD = build
JOBS = $(shell nproc)
CMAKE_OPTIONS =
CTEST_OPTIONS =
PYTESTS = tests/python

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all demo wheel test test-cpp test-python test-architectures test-install test-producers test-llama test-vllm test-arm test-races test-oclgrind clean

all:
	@scripts/configure $(BUILD) $(CMAKE_OPTIONS)
	cmake --build $(BUILD) --parallel $(JOBS)

demo:
	@scripts/install-packages build
	@$(MAKE) all CMAKE_OPTIONS="-DNYBBLE_FOR_THIS_MACHINE=ON $(CMAKE_OPTIONS)"
	$(BUILD)/nybble bench --shape 14336x4096 --batch 1,8,16

wheel:
	packaging/build-wheel $(BUILD)-wheel

test: test-cpp test-python

# Each test uses every core and some use gigabytes, so only two run at once, and idle threads sleep.
test-cpp:
	@scripts/install-packages build test
	@scripts/configure $(BUILD) -DNYBBLE_TESTS=ON $(CMAKE_OPTIONS)
	cmake --build $(BUILD) --parallel $(JOBS)
	OMP_WAIT_POLICY=passive ctest --test-dir $(BUILD) --parallel 2 --output-on-failure --no-tests=error $(CTEST_OPTIONS)

test-python:
	@scripts/install-packages build python
	scripts/python-environment $(BUILD)/venv
	@scripts/configure $(BUILD) -DNYBBLE_PYTHON=ON -DPython_EXECUTABLE=$(abspath $(BUILD))/venv/bin/python $(CMAKE_OPTIONS)
	cmake --build $(BUILD) --parallel $(JOBS) --target _core nybble_cli
	PYTHONPATH=$(abspath $(BUILD))/python $(BUILD)/venv/bin/pytest $(PYTESTS) -q -rsfx

test-architectures:
	NYBBLE_ALL_ARCHITECTURES=1 $(MAKE) test-python \
	  PYTESTS='$(patsubst %,tests/python/test_%.py,architectures every_model generation)'

test-install:
	@scripts/install-packages build python
	tests/python/installed_package.sh

test-producers: all
	python3 -m venv $(BUILD)/producers
	$(BUILD)/producers/bin/pip install --quiet -r tests/producers/requirements.txt
	NYBBLE_BUILD=$(BUILD) $(BUILD)/producers/bin/pytest tests/producers -rs

test-llama:
	@scripts/install-packages build test
	@scripts/configure $(BUILD)-llama -DNYBBLE_CUDA=OFF -DNYBBLE_OPENCL=OFF -DNYBBLE_CLI=OFF -DNYBBLE_TESTS=ON \
		-DNYBBLE_GGML_SOURCE=$(abspath $(or $(LLAMA),$(error Set LLAMA to the folder of llama.cpp))) \
		-DNYBBLE_LLAMA_PROGRAMS=$(abspath $(LLAMA))/build/bin $(CMAKE_OPTIONS)
	cmake --build $(BUILD)-llama --parallel $(JOBS) --target llama_test
	ctest --test-dir $(BUILD)-llama/tests/llama --output-on-failure --no-tests=error $(CTEST_OPTIONS)

# The package is installed, since vLLM finds it by its entry point.
test-vllm:
	@scripts/install-packages build python
	python3 -m venv $(BUILD)/vllm
	$(BUILD)/vllm/bin/pip install --quiet -r tests/vllm/requirements.txt .
	$(BUILD)/vllm/bin/pytest tests/vllm -q -rsf

# The first processor has NEON's dot products, and the second has not. QEMU 7.2 aborts when a forked child starts a thread.
test-arm:
	@scripts/install-packages build arm
	@scripts/configure $(BUILD)-arm --toolchain cmake/aarch64-qemu.cmake -DNYBBLE_CUDA=OFF -DNYBBLE_CLI=OFF -DNYBBLE_TESTS=ON $(CMAKE_OPTIONS)
	cmake --build $(BUILD)-arm --parallel $(JOBS) --target conformance_test
	qemu-aarch64 -cpu neoverse-n1 $(BUILD)-arm/conformance_test --gtest_filter='-*Large*:*Forked*:*cpu_neon:*portable'
	qemu-aarch64 -cpu cortex-a53 $(BUILD)-arm/conformance_test --gtest_filter='-*Large*:*Forked*:*portable'

# Only Clang's OpenMP tells the sanitizer how it synchronizes. It allows no threads after a fork.
test-races:
	@scripts/install-packages build test fuzz
	@CC=clang-14 CXX=clang++-14 scripts/configure $(BUILD)-races -DNYBBLE_CUDA=OFF -DNYBBLE_CLI=OFF -DNYBBLE_TESTS=ON \
		-DCMAKE_BUILD_TYPE=None '-DCMAKE_CXX_FLAGS=-O1 -g1 -fsanitize=thread'
	cmake --build $(BUILD)-races --parallel $(JOBS) --target conformance_test
	OMP_NUM_THREADS=4 TSAN_OPTIONS=ignore_noninstrumented_modules=1 $(BUILD)-races/conformance_test \
		--gtest_filter='*Threads*:Cpu.*:Sweep.WideMatrix*:Packing.*-*Forked*'

# Oclgrind is loaded as a driver, and reports only to its log. It cannot run what inlining leaves behind.
test-oclgrind:
	@scripts/install-packages build test oclgrind
	@scripts/configure $(BUILD) -DNYBBLE_TESTS=ON -DNYBBLE_OPENCL=ON $(CMAKE_OPTIONS)
	cmake --build $(BUILD) --parallel $(JOBS) --target conformance_test
	rm -f $(BUILD)/oclgrind.log
	OCL_ICD_VENDORS=$$(find /usr/lib -name liboclgrind-rt-icd.so) OCLGRIND_DATA_RACES=1 OCLGRIND_LOG=$(BUILD)/oclgrind.log \
		OCLGRIND_BUILD_OPTIONS=-Dalways_inline=noinline \
		$(BUILD)/conformance_test --gtest_filter='OpenClPlans.EachComputes*:Packing.DequantizesIntoAnyView/opencl*'
	diff /dev/null $(BUILD)/oclgrind.log

clean:
	rm -rf $(BUILD) $(BUILD)-llama $(BUILD)-arm $(BUILD)-races $(BUILD)-wheel dist
