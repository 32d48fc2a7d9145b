#include "ops/linear/launcher.hpp"

#include "ops/linear/input_scales.hpp"
#include "ops/linear/spec.hpp"
#include "ops/rms_norm/rms_norm.hpp"
#include "plan/core.hpp"
#include "weights/pack/packed_state.hpp"

namespace sluice {
namespace {

gemm::Gemm dense_gemm(const LinearSpec& spec, const device::Tiling& tiling, KernelList& kernels) {
  return {tiling, gemm_types(spec), spec.weight.n, spec.weight.k, kernels};
}

gemm::GemmCall call_of(const LinearSpec& spec, const TensorView& input,
                       const LinearOperands& operands) {
  gemm::GemmCall call{.weight = operands.weight.backend().packed,
                      .input = input,
                      .output = operands.output,
                      .bias = operands.bias.is_set() ? &operands.bias : nullptr,
                      .residual = adds_residual(operands) ? &operands.residual : nullptr,
                      .bias_in_halves = spec.weight.gating == Gating::Halves,
                      .alpha = operands.alpha,
                      .beta = operands.beta,
                      .gate_limit = spec.gate.value_or(Gate{}).limit};
  if (!operands.input.is_set()) add_input_scales(call, operands.quantized_input);
  return call;
}

}  // namespace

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

LinearLauncher::LinearLauncher(const LinearSpec& spec, KernelList& kernels) {
  if (spec.normalizes) {
    if (const auto tiling = normalizing_tiling(spec, kernels.device))
      fused_ = dense_gemm(spec, *tiling, kernels);
    norm_ = kernels.add(rms_norm_kernel(norm_spec(spec)));
  }
  if (Staging::is_needed(spec.weight)) staging_.emplace(spec.weight, kernels);
  const Schedule schedule = choose_schedule(spec, kernels.device);
  for (const auto& [most_rows, tiling] : schedule.ranges)
    gemms_.emplace_back(most_rows, dense_gemm(spec, tiling, kernels));
  if (schedule.most_own_rows < spec.max_rows)
    library_.emplace(spec, schedule.most_own_rows, kernels);
}

LinearLauncher::LinearLauncher(const LinearSpec& spec, KernelList& kernels,
                               const device::Tiling& tiling, int sms) {
  if (Staging::is_needed(spec.weight)) staging_.emplace(spec.weight, kernels);
  gemm::Gemm& only = gemms_.emplace_back(spec.max_rows, dense_gemm(spec, tiling, kernels)).second;
  only.sms = sms;
  if (spec.normalizes) fused_ = only;
}

void LinearLauncher::prepare(const LinearSpec& /*spec*/, detail::PlanCore& plan) {
  if (library_) library_->prepare(plan.home());
}

const gemm::Gemm& LinearLauncher::gemm_for(int64_t rows) const {
  return std::ranges::find_if(gemms_, [&](const auto& each) { return rows <= each.first; })->second;
}

LinearLauncher::Workspace LinearLauncher::workspace(const LinearSpec& spec, Carver& carver,
                                                    int64_t rows) const {
  const WeightSpec& weight = spec.weight;
  Workspace workspace;
  if (norm_) workspace.normalized = carver.aligned_rows(weight.activation, rows, weight.k);
  if (staging_)
    workspace.staged =
        carver.aligned_rows(weight.act_order ? weight.activation : DType::BF16, rows, weight.k);
  if (library_) workspace.library = library_->workspace(carver, rows);
  return workspace;
}

std::string LinearLauncher::describe(const LinearSpec& spec, int64_t rows) const {
  std::string own = gemm::describe(gemm_for(rows).tiling);
  if (fused_ && rows == 1)
    return concat(gemm::describe(fused_->tiling), " (", own, " without an aligned norm_weight)");
  if (!library_ || !library_->serves(rows)) return own;
  // The kernel for a contiguous output comes first.
  return byte_size(output_type(spec), spec.weight.n) % 16 == 0
             ? concat("cuBLASLt (", own, " for operands that it cannot take)")
             : concat(own, " (cuBLASLt may take an output with rows padded to 16 bytes)");
}

void LinearLauncher::launch(const LinearSpec& spec, const LinearOperands& operands,
                            Launches& launches) const {
  const TensorView* input = &input_rows(operands);
  const int64_t rows = input->shape[0];
  const auto* norm_weight = static_cast<const uint16_t*>(operands.norm_weight.data);
  if (fused_ && rows == 1 && norm_weight != nullptr &&
      reinterpret_cast<uintptr_t>(norm_weight) % 16 == 0) {
    gemm::GemmCall call = call_of(spec, *input, operands);
    call.norm = {.weight = norm_weight,
                 .output = operands.normalized.data,
                 .inverse_k = 1 / static_cast<float>(spec.weight.k),
                 .epsilon = operands.norm_epsilon,
                 .weight_offset = operands.norm_offset};
    return fused_->launch(launches, call);
  }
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

}  // namespace sluice
