# Each target first installs what it needs and the machine lacks: see scripts/setup.sh.

.PHONY: demo chat build test clean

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

test: build/build.ninja .deps/test-tools
	cmake --build build
	build/bin/sluice_tests --gtest_brief=1
	.deps/venv/bin/python -m pytest -q -rs tests/python

clean:
	rm -rf build

build/build.ninja: | .deps/setup
	cmake -S . -B build -G Ninja

.deps/setup: scripts/setup.sh
	scripts/setup.sh
	touch $@

.deps/test-tools: | .deps/setup
	.deps/venv/bin/pip install -q pytest numpy
	touch $@

# tokenizers 1 has another API, and transformers, which the tests use, does not take it.
.deps/chat-tools: Makefile | .deps/setup
	.deps/venv/bin/pip install -q 'tokenizers>=0.21,<1' jinja2
	touch $@
