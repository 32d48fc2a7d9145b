#include "ops/linear/normalizer.hpp"

#include "core/sizes.hpp"
#include "ops/linear/schedule.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice {
namespace {

RmsNormSpec norm_spec(const LinearSpec& spec) {
  return {.k = spec.weight.k, .max_rows = spec.max_rows, .dtype = spec.weight.activation};
}

}  // namespace

Normalizer::Normalizer(const Stream& stream, const LinearSpec& spec)
    : norm_(stream, norm_spec(spec)),
      rows_(stream.allocate(spec.weight.activation, {spec.max_rows, round_up(spec.weight.k, 8)})
                .slice(1, 0, spec.weight.k)) {
  if (stream.device().is_host()) return;
  cuda::ContextState& context = cuda::StreamState::of(stream).state();
  if (const auto tiling = normalizing_tiling(spec, context.properties())) {
    fused_.emplace(context, *tiling,
                   load_builtin(stream, gemm::gemm_kernel(*tiling, gemm_types(spec))),
                   spec.weight.n, dequantizer_of(spec.weight).chunks(spec.weight.k));
  }
}

void Normalizer::precompile(const LinearSpec& spec, const DeviceProperties& device) {
  RmsNormPlan::precompile(norm_spec(spec), device);
  if (const auto tiling = normalizing_tiling(spec, device)) {
    precompile_builtins({{gemm::gemm_kernel(*tiling, gemm_types(spec))}}, device);
  }
}

bool Normalizer::can_fuse(const LinearOperands& operands) {
  const TensorView& weight = operands.norm_weight;
  return operands.input.shape[0] == 1 && weight.is_set() &&
         reinterpret_cast<uintptr_t>(weight.data) % 16 == 0;
}

device::InputNorm Normalizer::fused_arguments(const LinearOperands& operands) {
  return {.weight = static_cast<const uint16_t*>(operands.norm_weight.data),
          .output = operands.normalized.data,
          .inverse_k = 1 / static_cast<float>(operands.input.shape[1]),
          .epsilon = operands.norm_epsilon,
          .weight_offset = operands.norm_offset};
}

TensorView Normalizer::execute(const Stream& stream, const LinearOperands& operands) const {
  TensorView rows = operands.normalized.is_set() ? operands.normalized
                                                 : rows_.slice(0, 0, operands.input.shape[0]);
  norm_.execute(stream, {.input = operands.input,
                         .weight = operands.norm_weight,
                         .output = rows,
                         .epsilon = operands.norm_epsilon,
                         .weight_offset = operands.norm_offset});
  return rows;
}

}  // namespace sluice
