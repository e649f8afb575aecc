PYTHON ?= python3
PYENV_PYTHON = $(lastword $(sort $(wildcard $(HOME)/.pyenv/versions/$(1).*/bin/python)))
# uv fetches a Python 3.10 if neither pyenv nor the PATH has one.
PYTHON310 ?= $(or $(call PYENV_PYTHON,3.10),3.10)
# The newest releases of some libraries need a newer Python than the development environment has.
PYTHON_NEWEST ?= $(or $(call PYENV_PYTHON,3.1[2-9]),$(PYTHON))
BIN := .venv/bin
# Compiling every installed module takes longer than compiling the few that are imported.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
MODELS := $(abspath .venv/test-models)
TEST_ENVIRONMENT := OMP_NUM_THREADS=1 EDGESEG_TEST_MODELS=$(MODELS)
PYTEST := $(TEST_ENVIRONMENT) $(BIN)/pytest
RESOLVE_FOR_JETSON := $(BIN)/uv pip compile --quiet pyproject.toml --extra jetson --extra bags \
	--constraint tests/jetpack.txt --only-binary :all:
ROS := .venv/ros

.PHONY: demo test test-suite test-quick test-simulated lint docs test-newest test-robot test-ros \
	test-models soak bench

# `make demo VIDEO=drive.mp4` segments your video instead of a synthetic one. The shell reads it
# from the environment, so that no character in its name can act as code.
override VIDEO := $(value VIDEO)
export VIDEO
demo: .venv/demo.installed
	$(BIN)/edgeseg export --model sasformer_b0 --int8 -o demo/sasformer_b0-int8.onnx
	test -n "$$VIDEO" || $(BIN)/python examples/synthetic_clip.py demo/street.mp4 --overwrite
	$(BIN)/edgeseg run --model demo/sasformer_b0-int8.onnx -o demo/overlay.mp4 --overwrite \
		-- "$${VIDEO:-demo/street.mp4}"
	@echo "Open $(CURDIR)/demo/overlay.mp4 in a browser or a player."

# The other targets run beside the main suite, and use the time in which it waits. Keeping freed
# memory avoids page faults.
test test-quick: export MALLOC_MMAP_THRESHOLD_ = 1000000000
test test-quick: export MALLOC_TRIM_THRESHOLD_ = 1000000000
test: .venv/dev.installed
	$(MAKE) --jobs 2 --output-sync lint test-suite test-robot docs test-simulated test-newest

# Exported once for all the test processes, some of which have no PyTorch.
test-models: .venv/dev.installed
	mkdir -p $(MODELS)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.support.exports $(MODELS)

test-suite: test-models
	$(PYTEST) --numprocesses 2 --dist worksteal

test-quick: .venv/dev.installed
	$(PYTEST) --numprocesses 2 --dist worksteal -m 'not slow'

# These tests load their own libcuda.so.1, so they need a process of their own.
test-simulated: test-models
	$(PYTEST) tests/simulated

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/dev.installed
	$(BIN)/mkdocs build --strict

# The wheel as a user gets it: installed by pip, without constraints.txt.
test-newest: .venv/dev.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.installation newest $(PYTHON_NEWEST)

# JetPack 6 and 7 must find aarch64 wheels. Then the runtime is tested on Python 3.10, with the
# oldest libraries that pyproject.toml allows and no PyTorch.
test-robot: test-models
	$(RESOLVE_FOR_JETSON) --python-version 3.10 --python-platform aarch64-manylinux_2_35 >/dev/null
	$(RESOLVE_FOR_JETSON) --python-version 3.12 --python-platform aarch64-manylinux_2_39 >/dev/null
	$(TEST_ENVIRONMENT) $(BIN)/python -m tests.installation oldest $(PYTHON310)

# The node against a live rclpy. These wheels are an unofficial build, so they get a throwaway home.
test-ros: test-models
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(ROS)
	$(BIN)/uv pip install --quiet --python $(ROS) --editable '.[cpu]' hypothesis pytest \
		'ros-rclpy[fastrtps]' ros-diagnostic-msgs ros-sensor-msgs
	$(TEST_ENVIRONMENT) $(ROS)/bin/python -m pytest tests/runtime/ros/test_node.py

soak: test-models
	$(BIN)/python -m tests.support.soak $(MODELS)/tiny.onnx

bench: .venv/demo.installed
	$(BIN)/python -m benchmarks.inference.frame_to_mask $${DATA:+--data "$$DATA"}

.venv/demo.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[all]'
	touch $@

.venv/dev.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/demo.installed

$(BIN)/python:
	$(PYTHON) -m venv .venv
