# Each target first installs what it needs and the machine lacks: see scripts/setup.sh.

.PHONY: demo chat build test test-programs reference clean

export MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
export PROMPT ?= What is the capital of France?

demo: build/build.ninja
	cmake --build build --target example_demo
	build/bin/example_demo

chat: build/build.ninja .deps/chat-tools
	cmake --build build --target example_decoder
	@.deps/venv/bin/python examples/decoder/chat.py "$$MODEL" "$$PROMPT"

build: build/build.ninja
	cmake --build build --target sluice_cli

# PyTorch downloads while the compiler runs.
test: | .deps/setup
	$(MAKE) -j2 test-programs .deps/test-tools
	build/bin/sluice_tests --gtest_brief=1
	PYTHONPATH=build/python .deps/venv/bin/python -m pytest -q -rs tests/python

test-programs: .deps/binding-tools
	cmake -S . -B build -G Ninja -DSLUICE_BUILD_PYTHON=ON \
	  -DPython_EXECUTABLE="$(CURDIR)/.deps/bindings/bin/python"
	cmake --build build

reference: test-programs
	PYTHONPATH=build/python .deps/bindings/bin/python scripts/reference.py >docs/reference.md

clean:
	rm -rf build

build/build.ninja: | .deps/setup
	cmake -S . -B build -G Ninja

.deps/setup: scripts/setup.sh
	scripts/setup.sh
	touch $@

.deps/test-tools: Makefile | .deps/setup
	.deps/venv/bin/pip install -q --no-compile pytest numpy torch transformers \
	  compressed-tensors accelerate 'nvidia-cuda-nvdisasm>=13,<14'
	touch $@

# Apart from PyTorch, whose CUDA headers the build would otherwise take as they arrive.
.deps/binding-tools: | .deps/setup
	scripts/setup.sh python3-dev
	python3 -m venv .deps/bindings
	.deps/bindings/bin/pip install -q 'nanobind>=3,<4'
	touch $@

# tokenizers 1 has another API, and transformers, which the tests use, does not take it.
.deps/chat-tools: Makefile | .deps/setup
	.deps/venv/bin/pip install -q 'tokenizers>=0.21,<1' jinja2
	touch $@
