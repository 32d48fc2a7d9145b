#include "plan/plan.hpp"

#include "ops/quantize/quantizer.hpp"

namespace sluice {

template <>
struct Op<QuantizeSpec> : OpOf<QuantizePlan> {
  static constexpr const char* kName = "QuantizePlan";

  static void check(const Spec& spec) { validate(spec); }
  static Symbols symbols(const Spec& spec) {
    return {{"input", spec.input},
            {"format", spec.format},
            {"k", spec.k},
            {"rows", size_up_to(spec.max_rows)}};
  }
  static OperandTable table(const Operands& o) {
    return {reads("input", o.input, "input[rows, k]", "Rows are faster on 16-byte boundaries."),
            writes("output", o.output, "format[rows, k]",
                   "Float scales are f32, by rows or by columns. NVFP4 has a global scale, with "
                   "either rule.")};
  }
  static void check(const Spec& spec, const Operands& o) {
    check_quantized_output("output", spec, o.output);
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    quantize_on_host(spec, o.input, o.output, faults);
  }

  Op(const Spec& spec, KernelList& kernels) : quantizer(spec, kernels) {}
  void workspace(const Spec& /*spec*/, Carver& carver, int64_t /*rows*/) const {
    quantizer.workspace(carver);
  }
  void launch(const Spec& /*spec*/, const Operands& o, Launches& launches) const {
    quantizer.launch(launches, o.input, o.output);
  }

  Quantizer quantizer;
};

template class Plan<QuantizeSpec, QuantizeOperands>;

MatrixView QuantizePlan::allocate_output(int64_t rows) const {
  return allocate_quantized(backend().home(), spec(), rows);
}

}  // namespace sluice
