# Shortcuts over CMake, which also works by itself.
#
#   make         build build/nybble
#   make demo    install what is missing, build, and multiply a layer of a real model's size on the best device
#   make test    install what is missing, build, and run the tests
#   make clean

BUILD = build
JOBS = $(shell nproc)
CMAKE_OPTIONS =

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all demo test clean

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

clean:
	rm -rf $(BUILD)
