#include "plan/plan.hpp"

#include "ops/select_rows/kernels/select_rows.cuh"
#include "runtime/vectors.hpp"
#include "sluice/ops/select_rows.hpp"

namespace sluice {

template <>
struct Op<SelectRowsSpec> : OpOf<SelectRowsPlan> {
  static constexpr const char* kName = "SelectRowsPlan";

  static void check(const Spec& spec) {
    require(bit_width(spec.dtype) % 8 == 0, "dtype: expected elements of whole bytes, got ",
            spec.dtype, "; pass its pairs as u8");
  }
  static Symbols symbols(const Spec& spec) { return {{"dtype", spec.dtype}}; }
  static OperandTable table(const Operands& o) {
    return {reads("input", o.input, "dtype[n, k] | dtype[n]", ""),
            reads("indices", o.indices, "index[picks]", "").reads_i64(),
            writes("output", o.output, "dtype[picks, k] | dtype[picks]", "Of the input's rank."),
            scalar("index_offset", o.index_offset,
                   "Added to each index. With -1, a batch's query_starts from 1 on select each "
                   "sequence's last row.")};
  }
  static void check(const Spec& /*spec*/, const Operands& o) {
    require(o.output.rank() == o.input.rank(), "output: expected the rank of ", o.input, ", got ",
            o.output);
  }

  static device::SelectRows work(const Operands& o, device::FaultRecord* faults) {
    return {static_cast<const uint8_t*>(o.input.data),
            o.indices.data,
            static_cast<uint8_t*>(o.output.data),
            faults,
            pitch_of(o.input, 0),
            pitch_of(o.output, 0),
            o.output.size_bytes() / o.output.shape[0],
            static_cast<int>(o.input.shape[0]),
            static_cast<int>(o.output.shape[0]),
            o.index_offset,
            o.indices.dtype == DType::I64,
            o.indices.dtype == DType::U32};
  }
  static void reference(const Spec& /*spec*/, const Operands& o, device::FaultRecord* faults) {
    const device::SelectRows rows = work(o, faults);
    for (int row = 0; row < rows.output_rows; ++row) rows.copy(row, 0, rows.width);
  }

  Op(const Spec& /*spec*/, KernelList& kernels)
      : kernel(kernels.add(entry_kernel("select_rows", "ops/select_rows/kernels/select_rows.cuh",
                                        "SelectRows", "SelectRows::kThreads", "arguments.run()"))) {
  }
  void launch(const Spec& /*spec*/, const Operands& o, Launches& launches) const {
    const device::SelectRows rows = work(o, launches.faults());
    launches.add(kernel,
                 cover_rows(rows.output_rows, ceil_div(rows.width, device::SelectRows::kBytes),
                            device::SelectRows::kThreads),
                 rows);
  }

  KernelId kernel;
};

template class Plan<SelectRowsSpec, SelectRowsOperands>;

}  // namespace sluice
