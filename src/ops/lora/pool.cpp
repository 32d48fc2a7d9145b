#include "ops/lora/pool.hpp"

#include "core/sizes.hpp"
#include "sluice/formats/numbers.hpp"

namespace sluice::lora {

using device::lora::Assignment;

void check_pool(int64_t rank, DType dtype) {
  using device::lora::kMostRank, device::lora::kRankUnit;
  require(rank >= kRankUnit && rank <= kMostRank && rank % kRankUnit == 0,
          "rank: expected a multiple of ", kRankUnit, " up to ", kMostRank, ", got ", rank);
  require(dtype == DType::BF16 || dtype == DType::F16, "dtype: expected bf16 or f16, got ", dtype);
}

OperandRow adapters_row(const TensorView& adapters) {
  return reads("adapters", adapters, "index[tokens]", "Each token's slot, or -1 for no adapter.")
      .reads_i64();
}

OperandRow ranks_row(const TensorView& ranks) {
  return reads("ranks", ranks, "index[slots] | none",
               "Each slot's own rank: a multiple of 8, from 0 to the spec's, which is the default. "
               "Values past it are not read.");
}

Assignment assignment_of(const TensorView& adapters, const TensorView& ranks, int64_t slots,
                         int64_t pool_rank, device::FaultRecord* faults) {
  return {.adapters = {static_cast<const int*>(adapters.data), adapters.dtype == DType::I64},
          .ranks = static_cast<const int*>(ranks.data),
          .faults = faults,
          .tokens = static_cast<int>(adapters.shape[0]),
          .slots = static_cast<int>(slots),
          .pool_rank = static_cast<int>(pool_rank)};
}

device::lora::Shrunk shrunk_of(const TensorView& view) {
  return {static_cast<uint16_t*>(view.data), view.strides[0], view.strides[1]};
}

Adapter adapter_of(const Assignment& assignment, int64_t token) {
  const int id = assignment.adapters[token];
  if (assignment.has_slot(id)) {
    const int rank = assignment.ranks != nullptr ? assignment.ranks[id] : assignment.pool_rank;
    if (assignment.allows_rank(rank)) return {id, rank};
  }
  if (id != device::Indices::kNone && assignment.faults != nullptr)
    report(assignment.faults, device::Fault::MatrixIndex);
  return {};
}

void* run_at(const TensorView& view, std::initializer_list<int64_t> indices) {
  int64_t offset = 0;
  for (int axis = 0; const int64_t index : indices) offset += index * view.strides[axis++];
  return static_cast<std::byte*>(view.data) + byte_size(view.dtype, offset);
}

std::vector<double> read_run(const TensorView& view, std::initializer_list<int64_t> indices,
                             int64_t count) {
  std::vector<double> values(count);
  if (count > 0) decode(view.dtype, run_at(view, indices), values);
  return values;
}

}  // namespace sluice::lora
