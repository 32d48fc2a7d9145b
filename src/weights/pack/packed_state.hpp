#pragma once

#include "jit/builtin.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice {

struct detail::PackedState {
  WeightSpec spec;
  Device device;
  int64_t matrices = 0;  ///< 0 unless it is a bank.
  int64_t size_bytes = 0;
  /// On the host context, for each weight: copies of the matrices that it was joined from.
  std::vector<std::vector<MatrixView>> plain{};
  /// On CUDA: pointers into the memory that `owner` holds.
  device::PackedMatrix packed{};
  std::shared_ptr<Owner> owner{};
  /// For cuBLASLt, of a plain tile: every channel has the same factor, and that is 1.
  bool has_one_factor = false;
  bool has_unit_factor = false;
  /// Each matrix starts on a multiple of 128 channels.
  bool has_whole_blocks = false;
};

/// The kernel that packs, and the empty one that follows it.
std::vector<BuiltinKernel> pack_kernels(const WeightSpec& spec);

}  // namespace sluice
