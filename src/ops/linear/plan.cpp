#include "plan/plan.hpp"
#include "ops/linear/launcher.hpp"
#include "ops/linear/reference.hpp"
#include "ops/linear/spec.hpp"
#include "ops/rms_norm/rms_norm.hpp"
#include "weights/pack/host_layout.hpp"

namespace sluice {

template <>
struct Op<LinearSpec> : OpOf<LinearPlan> {
  static constexpr const char* kName = "LinearPlan";
  using LinearLauncher::LinearLauncher;

  static void check(const Spec& spec) { validate(spec); }
  static Symbols symbols(const Spec& spec) {
    Symbols all = gemm_symbols(spec);
    all.insert(all.end(), {{"weight", spec.weight},
                           {"normalizes", spec.normalizes},
                           {"rows", size_up_to(spec.max_rows)}});
    return all;
  }
  static OperandTable table(const Operands& o) {
    return {
        reads("weight", o.weight, "weight", ""),
        reads("input", o.input, "activation[rows, k] without a quantised activation", "").aligned(),
        reads(
            "quantized_input", o.quantized_input, "format[rows, k] with a quantised activation",
            "For a weight packed for e4m3 or e2m1. FP8 and FP8Block have rows on 16-byte "
            "boundaries, and f32 scales: one, one a row, or [rows, ceil(k / 128)]. Only NVFP4 has "
            "a global scale, which may be on the host."),
        reads("bias", o.bias, "float[n] | none", "In the order that the weight's rows had."),
        writes("output", o.output, "output[rows, width]", "Its width is n, or n / 2 with gating.")
            .may_be("residual"),
        reads("residual", o.residual, "output[rows, width] | none", ""),
        scalar("alpha", o.alpha, ""),
        scalar("beta", o.beta, "With 0 the residual is not read."),
        reads("norm_weight", o.norm_weight, "activation[k] with normalizes | none",
              "Left out, it is all ones."),
        writes("normalized", o.normalized, "activation[rows, k] with normalizes | none",
               "The input after its norm.")
            .aligned(),
        scalar("norm_epsilon", o.norm_epsilon, "", kFromZero),
        scalar("norm_offset", o.norm_offset, "Added to norm_weight.", kFinite)};
  }
  static void check(const Spec& /*spec*/, const Operands& o) {
    check_quantized_input(o.quantized_input, 1);
  }

  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* /*faults*/) {
    TensorView input = o.input;
    if (spec.normalizes) {
      input = o.normalized.is_set() ? o.normalized : allocate_host_tensor(input.dtype, input.shape);
      rms_norm_reference(norm_spec(spec), norm_operands(o, input), nullptr);
    }
    const LinearResult result{input,
                              o.quantized_input,
                              host_matrices(o.weight.backend()),
                              spec.weight.gating,
                              spec.gate.value_or(Gate{}),
                              o.bias,
                              o.residual,
                              o.output,
                              o.alpha,
                              o.beta};
    ExactLinear(result).write_output();
  }

  static std::vector<BuiltinKernel> packers(const Spec& spec) { return pack_kernels(spec.weight); }
};

template class Plan<LinearSpec, LinearOperands>;

void execute_with_tiling(const Stream& stream, const LinearSpec& spec, const device::Tiling& tiling,
                         int sms, const LinearOperands& operands) {
  const detail::PlanState<LinearSpec> plan(stream, spec, tiling, sms);
  plan.execute(stream, plan.contract, operands);
}

}  // namespace sluice
