#pragma once

#include "jit/builtin.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice {

struct detail::PackedState {
  /// What cuBLASLt needs to know of a plain tile's scales.
  struct Uniformity {
    bool has_one_factor = false;    ///< Every channel has the same factor.
    bool has_unit_factor = false;   ///< That is 1.
    bool has_whole_blocks = false;  ///< Each matrix starts on a multiple of 128 channels.
  };

  WeightSpec spec;
  int64_t matrices = 0;  ///< 0 unless it is a bank.
  TensorView bytes;
  device::PackedMatrix packed{};  ///< On a GPU: pointers into those.
  Uniformity uniformity{};
};

/// The kernel that packs, and the empty one that follows it.
std::vector<BuiltinKernel> pack_kernels(const WeightSpec& spec);
BuiltinKernel unpack_kernel(const WeightSpec& spec);

}  // namespace sluice
