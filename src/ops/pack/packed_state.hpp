#pragma once

#include "jit/builtin.hpp"
#include "matmul/kernels/packed.cuh"
#include "sluice/ops/pack.hpp"

namespace sluice {

struct detail::PackedState {
  WeightSpec spec;
  Device device;
  int64_t size_bytes = 0;
  /// On the host context: a copy of the matrix as it was given.
  MatrixView plain{};
  /// On CUDA: pointers into the memory that `owner` holds.
  device::PackedMatrix packed{};
  std::shared_ptr<Owner> owner{};
};

/// The largest N, K or row count. Kernels count them in 32 bits, with room to round up.
constexpr int64_t kMaxExtent = int64_t{1} << 30;

/// Throws unless weights of this spec can be packed and multiplied.
void validate(const WeightSpec& spec);

/// Throws Unsupported on a card too old for our kernels.
void require_supported(const DeviceProperties& device);

/// The kernel that packs, and the empty one that follows it.
std::vector<BuiltinKernel> pack_kernels(const WeightSpec& spec);

}  // namespace sluice
