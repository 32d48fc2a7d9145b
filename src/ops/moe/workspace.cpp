#include "ops/moe/workspace.hpp"

#include <utility>

#include "formats/host_matrix.hpp"
#include "formats/quantized_layout.hpp"
#include "ops/moe/schedule.hpp"

namespace sluice {
namespace {

/// TMA is slow where it reaches past the last row of a tensor, so there is a tile's worth to spare.
int64_t with_spare_rows(int64_t rows, int64_t most) { return std::min(rows + 256, most); }

MatrixView take_quantized(Carver& carver, const std::optional<QuantizeSpec>& spec,
                          const float* one) {
  if (!spec) return {};
  if (spec->format == WeightFormat::NVFP4) {
    const TensorView rows = carver.tensor(DType::BF16, {spec->max_rows, spec->k});
    return {.codes = rows,
            .global_scale = TensorView::contiguous(one, DType::F32, {1}, rows.device)};
  }
  return QuantizedLayout{spec->format, spec->k, spec->span}.allocate(
      spec->max_rows, [&](DType dtype, const Dims& shape) {
        if (dtype != DType::F32) return carver.aligned_rows(dtype, shape[0], shape[1]);
        // By columns, since a GEMM reads one chunk's scales of many rows.
        TensorView scales = carver.tensor(dtype, shape);
        scales.strides = {1, shape[0]};
        return scales;
      });
}

MatrixView only_global_scale(const TensorView& given, const MatrixView& own) {
  return {.global_scale = given.is_set() ? given : own.global_scale};
}

}  // namespace

std::optional<QuantizeSpec> rounding_of(const MoeSpec& spec, const BankSpec& bank, int64_t rows) {
  const WeightSpec& weight = bank.weight;
  if (!quantizes_for(spec, bank)) return std::nullopt;
  return QuantizeSpec{
      .format = input_format(weight), .k = weight.k, .max_rows = rows, .input = row_type(spec)};
}

MoeWorkspace::MoeWorkspace(const MoeSpec& spec, Carver& carver, int64_t tokens, const float* one)
    : ids(spec.routing ? carver.tensor(DType::I32, {tokens, spec.top_k}) : TensorView{}),
      weights(spec.routing ? carver.tensor(DType::F32, ids.shape) : TensorView{}),
      places(carver.tensor(DType::I32, {tokens * spec.top_k})),
      sources(carver.tensor(DType::I32, places.shape)),
      rows(carver.tensor(DType::I32, {spec.down.matrices})),
      offsets(carver.tensor(DType::I32, rows.shape)),
      inner(carver.aligned_rows(inner_type(spec),
                                with_spare_rows(places.shape[0], spec.max_tokens * spec.top_k + 64),
                                spec.down.weight.k)),
      partials(carver.aligned_rows(row_type(spec), inner.shape[0], spec.down.weight.n)),
      quantized_input(take_quantized(
          carver, rounding_of(spec, spec.gate_up, with_spare_rows(tokens, spec.max_tokens)), one)),
      quantized_inner(take_quantized(carver, rounding_of(spec, spec.down, inner.shape[0]), one)),
      unit_scale(TensorView::contiguous(one, DType::F32, {1}, inner.device)),
      tickets{take_tickets(carver), take_tickets(carver)} {}

GroupedOperands MoeWorkspace::gate_up(const MoeOperands& operands) const {
  const bool is_quantized = operands.quantized_input.codes.is_set();
  return {.input = is_quantized ? TensorView{} : operands.input,
          .quantized_input = is_quantized
                                 ? operands.quantized_input
                                 : only_global_scale(operands.gate_up_input_scale, quantized_input),
          .bank = operands.gate_up,
          .alphas = operands.gate_up_alphas,
          .bias = operands.gate_up_bias,
          .output = inner,
          .output_scale = operands.inner_scale};
}

GroupedOperands MoeWorkspace::down(const MoeOperands& operands) const {
  GroupedOperands gemm{
      .input = inner,
      .quantized_input = only_global_scale(operands.down_input_scale, quantized_inner),
      .bank = operands.down,
      .alphas = operands.down_alphas,
      .bias = operands.down_bias,
      .output = partials};
  if (operands.inner_scale) {
    gemm.quantized_input = {
        .format = WeightFormat::FP8,
        .codes = std::exchange(gemm.input, {}),
        .scales = unit_scale,
        .global_scale = TensorView::contiguous(&*operands.inner_scale, DType::F32, {1})};
  }
  return gemm;
}

GroupedOperands MoeWorkspace::with_spread_input(GroupedOperands gate_up) const {
  if (gate_up.input.is_set()) {
    gate_up.input = partials;
    return gate_up;
  }
  const int64_t slots = partials.shape[0];
  const int64_t hidden = partials.shape[1];
  const TensorView bytes = partials.reinterpret(DType::E4M3, {2 * slots, hidden});
  MatrixView& input = gate_up.quantized_input;
  const int64_t columns = scale_grid(input).columns;
  input.codes = bytes.slice(0, 0, slots);
  input.scales = bytes.slice(0, slots, 2 * slots)
                     .reinterpret(DType::F32, {slots, hidden / 4})
                     .slice(1, 0, columns);
  input.scales.strides = {1, slots};
  return gate_up;
}

device::Routes MoeWorkspace::sorted_routes(const MoeOperands& operands, device::FaultRecord* status,
                                           bool gathers) const {
  const int experts = static_cast<int>(rows.size());
  const int slots = static_cast<int>(operands.ids.size());
  return {.rows = static_cast<const int*>(rows.data),
          .offsets = static_cast<const int*>(offsets.data),
          .sources = gathers ? static_cast<const int*>(sources.data) : nullptr,
          .status = status,
          .groups = experts,
          .matrices = experts,
          .most_rows = slots,
          .output_rows = slots,
          .scale_rows = slots,
          .input_rows = slots,
          .top_k = gathers ? static_cast<int>(operands.ids.shape[1]) : 1};
}

}  // namespace sluice
