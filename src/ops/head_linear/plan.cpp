#include "plan/plan.hpp"

#include "ops/attention/batch.hpp"
#include "ops/head_linear/head_gemm.hpp"

namespace sluice {

template <>
struct Op<HeadLinearSpec> : OpOf<HeadLinearPlan> {
  static constexpr const char* kName = "HeadLinearPlan";

  static void check(const Spec& spec) {
    name(spec.format);  // Refuses a value that is no format.
    require_range("heads", spec.heads, 1, 1024);
    attention::require_head_dim("input_dim", spec.input_dim);
    attention::require_head_dim("output_dim", spec.output_dim);
    const HeadGemm gemm(spec);
    require_range("head_rows", gemm.head_rows(), gemm.matrix_rows(), 1 << 16);
    require_range("first_row", spec.first_row, 0, gemm.head_rows() - gemm.matrix_rows());
    attention::require_types(spec.dtype, {});
  }
  static Symbols symbols(const Spec& spec) {
    return {{"format", spec.format},
            {"dtype", spec.dtype},
            {"heads", spec.heads},
            {"input_dim", spec.input_dim},
            {"output_dim", spec.output_dim},
            {"n", spec.heads * HeadGemm(spec).head_rows()},
            {"k", spec.transposed ? spec.output_dim : spec.input_dim},
            {"tokens", size_up_to(1 << 24)}};
  }
  static OperandTable table(const Operands& o) {
    return {reads("input", o.input, "dtype[tokens, heads, input_dim] | dtype[tokens, input_dim]",
                  "Without an axis of heads, all of them read the same.")
                .aligned(),
            reads("weight", o.weight, "format[n, k]",
                  "As upload() leaves it. n is heads * head_rows, and k is input_dim or, if "
                  "transposed, output_dim."),
            writes("output", o.output, "dtype[tokens, heads, output_dim]", "").aligned()};
  }

  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* /*faults*/) {
    HeadGemm(spec).reference(o);
  }

  Op(const Spec& spec, KernelList& kernels)
      : gemm(spec),
        kernel(kernels.add(entry_kernel("head_linear", "ops/head_linear/kernels/gemm.cuh",
                                        "head_linear::Arguments", gemm.launch_bounds(),
                                        gemm.type() + "(arguments).run()"))) {}
  void launch(const Spec& /*spec*/, const Operands& o, Launches& launches) const {
    const device::head_linear::Arguments all = gemm.arguments(o, launches.device());
    launches.add(kernel,
                 pdl_launch({gemm.columns(), ceil_div(all.tokens, all.block_tokens)},
                            device::head_linear::kWarps * device::kWarpSize),
                 all);
  }

  HeadGemm gemm;
  KernelId kernel;
};

template class Plan<HeadLinearSpec, HeadLinearOperands>;

}  // namespace sluice
