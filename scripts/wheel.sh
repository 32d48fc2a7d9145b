#!/usr/bin/env bash
# Builds one manylinux wheel for every CPython from 3.10 on: scripts/wheel.sh [SOURCE [FOLDER]].
# SOURCE is anything that pip takes. The wheel needs a glibc about as new as this machine's.
set -euo pipefail
source=${1:-$(dirname "$0")/..}
folder=${2:-dist}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${PYTHON:-python3}" -m venv "$work/tools"
export PATH="$work/tools/bin:$PATH"
pip install -q auditwheel patchelf
pip wheel --no-deps --config-settings wheel.py-api=cp310 --wheel-dir "$work/built" "$source"
# This adds libgomp, and refuses any other library or symbol that manylinux does not promise.
auditwheel repair --wheel-dir "$folder" "$work"/built/*.whl
