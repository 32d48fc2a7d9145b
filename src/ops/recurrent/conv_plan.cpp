#include "ops/attention/batch.hpp"
#include "ops/recurrent/reference.hpp"
#include "ops/recurrent/schedule.hpp"
#include "plan/plan.hpp"

namespace sluice {

template <>
struct Op<CausalConvSpec> : OpOf<CausalConvPlan> {
  static constexpr const char* kName = "CausalConvPlan";

  static void check(const Spec& spec) {
    require(spec.channels > 0 && spec.channels <= 1 << 20 && spec.channels % 8 == 0,
            "channels: expected a multiple of 8 up to 2^20, got ", spec.channels);
    require_range("width", spec.width, 2, recurrent::kMostConvWidth);
    attention::require_types(spec.dtype, {});
  }
  static Symbols symbols(const Spec& spec) {
    return {{"dtype", spec.dtype},
            {"channels", spec.channels},
            {"width", spec.width},
            {"history", spec.width - 1},
            {"tokens", size_up_to(recurrent::kMostTokens)},
            {"batch", AtMost{recurrent::kMostBatch}}};
  }
  static OperandTable table(const Operands& o) {
    return recurrent::with_batch(
        o, {reads("input", o.input, "dtype[tokens, channels]", "").aligned(),
            reads("input_gate", o.input_gate, "dtype[tokens, channels] | none",
                  "A factor on the input. The product is rounded to dtype.")
                .aligned(),
            reads("output_gate", o.output_gate, "dtype[tokens, channels] | none",
                  "A factor on the output, after any SiLU.")
                .aligned(),
            reads("weight", o.weight, "float[channels, width]", "The newest input's is last."),
            reads("bias", o.bias, "float[channels] | none", ""),
            writes("state", o.state, "dtype[pool, history, channels]",
                   "The last width - 1 inputs, oldest first. Read, and updated.")
                .aligned(),
            writes("output", o.output, "dtype[tokens, channels]", "").aligned()});
  }
  static void check(const Spec& /*spec*/, const Operands& o) {
    attention::require_equal_shares("input", o.input, o.slots.shape[0], o.query_starts, {});
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    recurrent::reference(spec, o, faults);
  }

  Op(const Spec& spec, KernelList& kernels)
      : kernel(kernels.add(recurrent::conv_kernel(spec.dtype, spec.width, spec.silu, false))) {}
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    const device::recurrent::ConvArguments all{recurrent::batch_of(o, launches.faults()),
                                               recurrent::conv_of(o.weight, o.bias, o.state),
                                               recurrent::rows_of(o.input),
                                               recurrent::rows_of(o.input_gate),
                                               recurrent::rows_of(o.output_gate),
                                               recurrent::rows_of(o.output),
                                               static_cast<int>(spec.channels)};
    launches.add(kernel, recurrent::conv_launch(all), all);
  }

  KernelId kernel;
};

template class Plan<CausalConvSpec, CausalConvOperands>;

}  // namespace sluice
