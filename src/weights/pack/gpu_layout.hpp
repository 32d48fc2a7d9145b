#pragma once

// Where the parts of a packed weight lie on a GPU, and the launches that fill and read them.

#include "weights/pack/joining.hpp"
#include "weights/pack/packed_state.hpp"

namespace sluice {

struct GpuLayout {
  device::PackedMatrix packed;
  int64_t size_bytes;
};
/// `matrices` is 0 unless it is a bank. With no memory it only measures.
GpuLayout gpu_layout(const WeightSpec& spec, int64_t matrices, void* memory = nullptr);

/// Packs the weights from matrix `first` on.
void pack_on_gpu(const Stream& stream, const detail::PackedState& state, int64_t first,
                 const std::vector<Joined>& weights);
void unpack_on_gpu(const Stream& stream, const detail::PackedState& state, int64_t index,
                   const Joined& weight);

}  // namespace sluice
