#pragma once

// What the plans that write caches share: their kernels' arguments, and their references' steps.

#include <array>
#include <span>
#include <vector>

#include "ops/cache/pools.hpp"

namespace sluice::cache {

/// With no scale given, a value that saturates e4m3 is a fault.
device::cache::Part part_of(const device::cache::Heads& input, const device::cache::Heads& output,
                            DType stored, const TensorView& norm, std::optional<float> scale);

/// From operands with slots, positions, cos_sin and epsilon.
device::cache::WriteArguments write_arguments(const auto& operands,
                                              const std::array<device::cache::Part, 3>& parts,
                                              int64_t slot_count, int64_t page_size,
                                              int64_t query_heads, int64_t kv_heads,
                                              device::FaultRecord* faults) {
  const TensorView& table = operands.cos_sin;
  return {.parts = {parts[0], parts[1], parts[2]},
          .slots = indices_of(operands.slots),
          .positions = indices_of(operands.positions),
          .cos_sin = table.data,
          .cos_sin_stride = table.is_set() ? table.strides[0] : 0,
          .cos_sin_type = float_type(table.dtype),
          .position_count = static_cast<uint32_t>(table.is_set() ? table.shape[0] : 0),
          .slot_count = static_cast<uint32_t>(slot_count),
          .page_size = static_cast<uint32_t>(page_size),
          .query_heads = static_cast<int>(query_heads),
          .kv_heads = static_cast<int>(kv_heads),
          .epsilon = operands.epsilon,
          .status = faults};
}

using Values = std::vector<double>;

Values read(DType dtype, const void* data, int64_t count);

/// An RMS norm with no weight.
void normalize(std::span<double> head, double epsilon);
/// One with a weight, unless that is not set.
void normalize(std::span<double> head, const TensorView& norm, double epsilon);

/// A token's cosines, then its sines. None with no table, or for a position outside it.
Values angles_of(const device::cache::WriteArguments& arguments, const TensorView& cos_sin,
                 int64_t token);
/// RoPE, on as many leading values as there are cosines and sines.
void rotate(std::span<double> head, const Values& cos_sin, bool interleaved);

/// Divides by the scale, and rounds into a head of a slot that is in the cache.
void store(const device::cache::WriteArguments& arguments, const device::cache::Part& part,
           DType stored, int slot, int64_t head, Values row, std::optional<float> scale);

/// Rounds to e4m3 under the least power of two that fits them all, and returns that.
float quantize_block(std::span<const double> values, uint8_t* codes);

}  // namespace sluice::cache
