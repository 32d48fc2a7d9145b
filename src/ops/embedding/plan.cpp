#include "plan/plan.hpp"
#include "ops/dequantize/dequantizer.hpp"
#include "runtime/vectors.hpp"
#include "sluice/ops/embedding.hpp"

namespace sluice {

template <>
struct Op<EmbeddingSpec> : OpOf<EmbeddingPlan> {
  static constexpr const char* kName = "EmbeddingPlan";

  static void check(const Spec& spec) { Dequantizer::check(spec.format, spec.output); }
  static Symbols symbols(const Spec& spec) {
    return {{"format", spec.format}, {"output", spec.output}};
  }
  static OperandTable table(const Operands& o) {
    return {reads("table", o.table, "format[vocabulary, k]",
                  "As upload() or a QuantizePlan leaves it."),
            reads("ids", o.ids, "index[tokens]", "").reads_i64(),
            writes("output", o.output, "output[tokens, k]", "")};
  }
  static void reference(const Spec& /*spec*/, const Operands& o, device::FaultRecord* faults) {
    std::vector<double> values(o.table.k());
    for (int64_t row = 0; row < o.ids.shape[0]; ++row) {
      const int id = indices_of(o.ids)[row];
      if (id >= 0 && id < o.table.n()) {
        dequantize_row(o.table, id, values);
      } else {
        if (id != device::Indices::kNone) report(faults, device::Fault::RowIndex);
        std::ranges::fill(values, 0);
      }
      encode(o.output.dtype, values, row_start(o.output, row));
    }
  }

  Op(const Spec& spec, KernelList& kernels) : dequantizer(spec.format, spec.output, kernels) {}
  void launch(const Spec& /*spec*/, const Operands& o, Launches& launches) const {
    dequantizer.launch(launches, o.table, o.output, o.ids);
  }

  Dequantizer dequantizer;
};

template class Plan<EmbeddingSpec, EmbeddingOperands>;

}  // namespace sluice
