#include "plan/narrowing.hpp"

namespace sluice::detail {

Narrowing::Narrowing(const OperandTable& table, void* operands, Carver& room) {
  for (const OperandRow& row : table) {
    if (!row.is_narrowed) continue;
    auto& view = row.in<TensorView>(operands);
    if (!view.is_set() || view.dtype != DType::I64) continue;
    const TensorView narrow = room.tensor(DType::I32, view.shape, Area::Indices);
    const device::NarrowArguments::Array array{static_cast<int64_t*>(view.data),
                                               static_cast<int*>(narrow.data), view.size(),
                                               view.shape[view.rank() - 1], view.strides[0]};
    before.arrays[before.array_count++] = array;
    if (row.is_written) after.arrays[after.array_count++] = array;
    view = narrow;
  }
}

BuiltinKernel Narrowing::kernel() {
  return entry_kernel("narrow", "plan/kernels/narrow.cuh", "NarrowArguments", "kNarrowThreads",
                      "arguments.run()");
}

LaunchConfig Narrowing::config(const device::NarrowArguments& arguments) {
  int64_t most = 0;
  for (const auto& array : arguments.arrays) most = std::max(most, array.count);
  return {.grid = {static_cast<uint32_t>(
                       std::min<int64_t>(ceil_div(most, device::kNarrowThreads), 1024)),
                   static_cast<uint32_t>(arguments.array_count)},
          .block = {device::kNarrowThreads},
          .dependent = true};
}

}  // namespace sluice::detail
