#include "plan/plan.hpp"
#include "ops/dequantize/dequantizer.hpp"
#include "sluice/ops/dequantize.hpp"

namespace sluice {

template <>
struct Op<DequantizeSpec> : OpOf<DequantizePlan> {
  static constexpr const char* kName = "DequantizePlan";

  static void check(const Spec& spec) { Dequantizer::check(spec.format, spec.output); }
  static Symbols symbols(const Spec& spec) {
    return {{"format", spec.format}, {"output", spec.output}};
  }
  static OperandTable table(const Operands& o) {
    return {reads("input", o.input, "format[rows, k]", "As upload() or a QuantizePlan leaves it."),
            writes("output", o.output, "output[rows, k]", "")};
  }
  static void reference(const Spec& /*spec*/, const Operands& o, device::FaultRecord* /*faults*/) {
    dequantize_into(o.input, o.output);
  }

  Op(const Spec& spec, KernelList& kernels) : dequantizer(spec.format, spec.output, kernels) {}
  void launch(const Spec& /*spec*/, const Operands& o, Launches& launches) const {
    dequantizer.launch(launches, o.input, o.output);
  }

  Dequantizer dequantizer;
};

template class Plan<DequantizeSpec, DequantizeOperands>;

}  // namespace sluice
