#include "plan/plan.hpp"

#include "gemm/gemm.hpp"
#include "ops/linear/block_scaled.hpp"
#include "ops/linear/library_path.hpp"
#include "ops/linear/reference.hpp"
#include "ops/linear/schedule.hpp"
#include "ops/linear/spec.hpp"
#include "ops/linear/staging.hpp"
#include "ops/rms_norm/rms_norm.hpp"
#include "runtime/vectors.hpp"
#include "weights/pack/host_layout.hpp"
#include "weights/pack/packed_state.hpp"

namespace sluice {
namespace {

/// The norm that a spec puts before its GEMM, writing to `rows`.
RmsNormSpec norm_spec(const LinearSpec& spec) {
  return {.k = spec.weight.k, .max_rows = spec.max_rows, .dtype = spec.weight.activation};
}

RmsNormOperands norm_operands(const LinearOperands& operands, const TensorView& rows) {
  return {.input = operands.input,
          .weight = operands.norm_weight,
          .output = rows,
          .epsilon = operands.norm_epsilon,
          .weight_offset = operands.norm_offset};
}

/// The same for a GEMM that includes it, unless that cannot take the operands.
std::optional<device::InputNorm> fused_norm(const LinearSpec& spec, const LinearOperands& o) {
  const int64_t pitch = o.normalized.is_set() ? pitch_of(o.normalized, 0) : 0;
  if (!o.norm_weight.is_set() || reinterpret_cast<uintptr_t>(o.norm_weight.data) % 16 != 0 ||
      pitch > UINT32_MAX)
    return {};
  return device::InputNorm{.weight = static_cast<const uint16_t*>(o.norm_weight.data),
                           .output = static_cast<uint8_t*>(o.normalized.data),
                           .inverse_k = 1 / static_cast<float>(spec.weight.k),
                           .epsilon = o.norm_epsilon,
                           .weight_offset = o.norm_offset,
                           .output_pitch = static_cast<uint32_t>(pitch)};
}

gemm::Gemm dense_gemm(const LinearSpec& spec, const device::Tiling& tiling, KernelList& kernels) {
  return {tiling, gemm_types(spec), spec.weight.n, spec.weight.k, kernels};
}

gemm::GemmCall call_of(const LinearSpec& spec, const TensorView& input,
                       const LinearOperands& operands) {
  gemm::GemmCall call{
      .weight = operands.weight.backend().packed,
      .input = input,
      .output = operands.output,
      .bias = operands.bias.is_set() ? &operands.bias : nullptr,
      .residual = adds_residual(operands) ? &operands.residual : nullptr,
      .bias_in_halves = spec.weight.gating == Gating::Halves,
      .alpha = operands.alpha,
      .beta = operands.beta,
      .gate_limit = spec.soft_cap != 0 ? spec.soft_cap : spec.gate.value_or(Gate{}).limit,
      .output_scale = operands.output_scale.value_or(1)};
  if (!operands.input.is_set()) add_input_scales(call, operands.quantized_input);
  return call;
}

}  // namespace

template <>
struct Op<LinearSpec> : OpOf<LinearPlan> {
  static constexpr const char* kName = "LinearPlan";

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
            "For a weight packed for e4m3 or e2m1, in its format, or in FP8 for W4A8. FP8 and "
            "FP8Block have rows on 16-byte "
            "boundaries, and f32 scales: one, one a row, or [rows, ceil(k / 128)]. Only NVFP4 has "
            "a global scale, which may be on the host."),
        reads("bias", o.bias, "float[n] | none", "In the order that the weight's rows had."),
        writes("output", o.output, "output[rows, width]", "Its width is n, or n / 2 with gating.")
            .may_be("residual"),
        reads("residual", o.residual, "output[rows, width] without an e4m3 output | none", ""),
        scalar("alpha", o.alpha, ""),
        scalar("beta", o.beta, "With 0 the residual is not read."),
        reads("norm_weight", o.norm_weight, "activation[k] with normalizes | none",
              "Left out, it is all ones."),
        writes("normalized", o.normalized, "activation[rows, k] with normalizes | none",
               "The input after its norm.")
            .aligned(),
        scalar("norm_epsilon", o.norm_epsilon, "", kFromZero),
        scalar("norm_offset", o.norm_offset, "Added to norm_weight.", kFinite),
        scalar(
            "output_scale", o.output_scale,
            "An e4m3 output needs it, and is the result divided by it. Values past 448 saturate.",
            kScaleRange)};
  }
  static void check(const Spec& spec, const Operands& o) {
    check_output_scale("output_scale", o.output_scale, output_type(spec));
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
                              o.beta,
                              spec.soft_cap,
                              o.output_scale.value_or(1)};
    ExactLinear(result).write_output();
  }

  static std::vector<BuiltinKernel> packers(const Spec& spec) { return pack_kernels(spec.weight); }

  Op(const Spec& spec, KernelList& kernels) {
    if (spec.normalizes) {
      for (const device::Tiling& tiling : normalizing_tilings(spec, kernels.device))
        fused_.push_back(dense_gemm(spec, tiling, kernels));
      norm_ = kernels.add(rms_norm_kernel(norm_spec(spec)));
    }
    const Schedule schedule =
        choose_schedule(spec, kernels.device, block_scaled_mma(spec, kernels));
    if (Staging::is_needed(spec.weight))
      staging_.emplace(spec.weight, schedule.ranges[0].tiling, kernels);
    for (const auto& [most_rows, tiling] : schedule.ranges)
      gemms_.emplace_back(most_rows, dense_gemm(spec, tiling, kernels));
    if (schedule.most_own_rows < spec.max_rows)
      library_.emplace(spec, schedule.most_own_rows, kernels);
  }

  /// See execute_with_tiling.
  Op(const Spec& spec, KernelList& kernels, const device::Tiling& tiling, int sms) {
    if (Staging::is_needed(spec.weight)) staging_.emplace(spec.weight, tiling, kernels);
    gemm::Gemm& only = gemms_.emplace_back(spec.max_rows, dense_gemm(spec, tiling, kernels)).second;
    only.sms = sms;
    if (spec.normalizes) fused_.push_back(only);
  }

  void prepare(const Spec& /*spec*/, detail::PlanCore& plan) {
    if (library_) library_->prepare(plan.home());
  }

  [[nodiscard]] const gemm::Gemm& gemm_for(int64_t rows) const {
    return std::ranges::find_if(gemms_, [&](const auto& each) { return rows <= each.first; })
        ->second;
  }

  /// One that includes the norm of so many rows, or null.
  [[nodiscard]] const gemm::Gemm* fused_for(int64_t rows) const {
    const auto found =
        std::ranges::find_if(fused_, [&](const auto& each) { return rows <= each.tiling.rows; });
    return rows > 0 && found != fused_.end() ? &*found : nullptr;
  }

  struct Workspace {
    TensorView normalized{};
    TensorView staged{};
    LibraryPath::Workspace library{};
  };
  Workspace workspace(const Spec& spec, Carver& carver, int64_t rows) const {
    const WeightSpec& weight = spec.weight;
    Workspace workspace;
    if (norm_) workspace.normalized = carver.aligned_rows(weight.activation, rows, weight.k);
    if (staging_) workspace.staged = staging_->workspace(carver, rows);
    if (library_) workspace.library = library_->workspace(carver, rows);
    return workspace;
  }

  [[nodiscard]] std::string describe(const Spec& spec, int64_t rows) const {
    std::string own = gemm::describe(gemm_for(rows).tiling);
    if (const gemm::Gemm* fused = fused_for(rows))
      return concat(gemm::describe(fused->tiling), " (", own, " without an aligned norm_weight)");
    if (!library_ || !library_->serves(rows)) return own;
    // The kernel for the most common operands comes first.
    if (library_->leaves_row_scales())
      return concat(own, " (cuBLASLt may take an input and a weight that each have one scale)");
    return byte_size(output_type(spec), spec.weight.n) % 16 == 0
               ? concat("cuBLASLt (", own, " for operands that it cannot take)")
               : concat(own, " (cuBLASLt may take an output with rows padded to 16 bytes)");
  }

  /// Any norm, any staging, and then our GEMM or cuBLASLt's. On Hopper the norm of a few rows is
  /// fused into the GEMM.
  void launch(const Spec& spec, const Operands& operands, Launches& launches) const {
    const TensorView* input = &input_rows(operands);
    const int64_t rows = input->shape[0];
    if (const gemm::Gemm* fused = fused_for(rows)) {
      if (const std::optional<device::InputNorm> norm = fused_norm(spec, operands)) {
        gemm::GemmCall call = call_of(spec, *input, operands);
        call.norm = *norm;
        return fused->launch(launches, call);
      }
    }
    if (!norm_ && !staging_ && !library_)
      return gemm_for(rows).launch(launches, call_of(spec, *input, operands));
    const Workspace parts = workspace(spec, launches.workspace(), rows);
    if (norm_) {
      input = operands.normalized.is_set() ? &operands.normalized : &parts.normalized;
      launch_rms_norm(launches, *norm_, norm_spec(spec), norm_operands(operands, *input));
    }
    if (staging_) {
      staging_->launch(launches, *input, operands, parts.staged);
      input = &parts.staged;
    } else if (library_ && library_->launch(launches, *input, operands, parts.library)) {
      return;
    }
    gemm_for(rows).launch(launches, call_of(spec, *input, operands));
  }

 private:
  std::vector<gemm::Gemm> fused_;
  std::optional<KernelId> norm_;
  std::optional<Staging> staging_;
  std::vector<std::pair<int64_t, gemm::Gemm>> gemms_;  ///< Each with its most rows, ascending.
  std::optional<LibraryPath> library_;
};

template class Plan<LinearSpec, LinearOperands>;

void execute_with_tiling(const Stream& stream, const LinearSpec& spec, const device::Tiling& tiling,
                         int sms, const LinearOperands& operands) {
  const detail::PlanState<LinearSpec> plan(stream, spec, tiling, sms);
  plan.execute(stream, plan.contract, operands);
}

}  // namespace sluice
