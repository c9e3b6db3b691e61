# Shortcuts over CMake, which also works by itself.
#
#   make         build build/nybble
#   make demo    install what is missing, build, and multiply a layer of a real model's size on the best device
#   make test    install what is missing, build, and run the tests
#   make test-producers    compare the readers with the Python packages that write the formats; installs gigabytes
#   make clean

BUILD = build
JOBS = $(shell nproc)
CMAKE_OPTIONS =

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all demo test test-producers clean

all:
	@scripts/configure $(BUILD) $(CMAKE_OPTIONS)
	cmake --build $(BUILD) --parallel $(JOBS) --target nybble_cli

demo:
	@scripts/install-packages build
	@$(MAKE) all
	$(BUILD)/nybble bench --shape 14336x4096 --batch 1,8,16

# Each test uses every core and some use gigabytes, so only two run at once, and idle threads sleep.
test:
	@scripts/install-packages build test
	@scripts/configure $(BUILD) -DNYBBLE_TESTS=ON $(CMAKE_OPTIONS)
	cmake --build $(BUILD) --parallel $(JOBS)
	OMP_WAIT_POLICY=passive ctest --test-dir $(BUILD) --parallel 2 --output-on-failure --no-tests=error

test-producers: all
	python3 -m venv $(BUILD)/producers
	$(BUILD)/producers/bin/pip install --quiet -r tests/producers/requirements.txt
	NYBBLE_BUILD=$(BUILD) $(BUILD)/producers/bin/pytest tests/producers -rs

clean:
	rm -rf $(BUILD)
