#!/usr/bin/env bash
# Installs what building and testing need and the machine lacks, on Debian or Ubuntu: packages with
# apt, and NVIDIA's wheels into .deps/cuda when there is no CUDA 13 toolkit. Arguments name more apt
# packages.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(g++ cmake ninja-build nlohmann-json3-dev libcli11-dev libgtest-dev libgmock-dev
  python3 python3-venv ca-certificates "$@")

if command -v apt-get >/dev/null; then
  missing=()
  for package in "${packages[@]}"; do
    status=$(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null || true)
    [[ $status == installed ]] || missing+=("$package")
  done
  if ((${#missing[@]})); then
    echo "Installing with apt: ${missing[*]}"
    apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}"
  fi
else
  echo "This is not Debian or Ubuntu. The build needs your system's: ${packages[*]}"
fi

[[ -x .deps/venv/bin/pip ]] || python3 -m venv .deps/venv

for root in .deps/cuda/nvidia/cu13 "${CUDA_HOME:-}" "${CUDA_PATH:-}" /usr/local/cuda /usr; do
  if grep -qs '^#define CUDA_VERSION 13' "$root/include/cuda.h" && [[ -f $root/include/nvrtc.h ]]; then
    exit 0
  fi
done
wheels=('nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-nvrtc==13.0.*' 'nvidia-nvtx==13.0.*'
  'nvidia-cuda-crt==13.0.*' 'nvidia-cuda-cccl==13.0.*')
# cuBLAS is 400 MB, and of no use with no GPU.
if command -v nvidia-smi >/dev/null; then wheels+=('nvidia-cublas==13.1.*'); fi
echo "No CUDA 13 toolkit was found. Installing into .deps/cuda: ${wheels[*]}"
.deps/venv/bin/pip install -q --no-deps --upgrade --target .deps/cuda "${wheels[@]}"
