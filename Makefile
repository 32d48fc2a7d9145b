# Each target first installs what it needs and the machine lacks: see scripts/setup.sh.

.PHONY: demo build test clean

demo: build/build.ninja
	cmake --build build --target example_demo
	build/bin/example_demo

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
