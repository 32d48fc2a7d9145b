#include "ops/grouped/grouped_op.hpp"

#include "formats/host_matrix.hpp"
#include "ops/linear/block_scaled.hpp"
#include "ops/linear/reference.hpp"
#include "weights/pack/host_layout.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice {
namespace {

/// The values of a row whose scales are `shift` rows further on.
ExactLinear::Values input_row(const GroupedOperands& operands, int64_t row, int64_t shift) {
  if (shift == 0) return exact_row(operands.input, operands.quantized_input, row);
  MatrixView repeated = operands.quantized_input;
  repeated.codes.data = row_start(repeated.codes, row);
  repeated.codes.shape[0] = row + shift + 1;
  repeated.codes.strides[0] = 0;
  return exact_row({}, repeated, row + shift);
}

}  // namespace

void add_gemm_rows(OperandTable& table, const std::string& prefix, const GroupedOperands& gemm,
                   const char* input_rows) {
  const std::string plain =
      concat("activation[", input_rows, ", k] without a quantised activation");
  const std::string quantized = concat("format[", input_rows, ", k] with a quantised activation");
  table.insert(table.end(),
               {reads(prefix + "bank", gemm.bank, "bank", ""),
                writes(prefix + "output", gemm.output, "output[rows, width]",
                       "Its width is n, or n / 2 with gating."),
                reads(prefix + "input", gemm.input, plain.c_str(), "").aligned(),
                reads(prefix + "quantized_input", gemm.quantized_input, quantized.c_str(),
                      "As a LinearPlan's, but rows of NVFP4 codes start on 8-byte boundaries, and "
                      "all others on 16."),
                reads(prefix + "alphas", gemm.alphas, "f32[matrices] | none", ""),
                reads(prefix + "bias", gemm.bias, "float[matrices, n] | none", "").contiguous(),
                scalar(prefix + "output_scale", gemm.output_scale,
                       "As a LinearPlan's, for an e4m3 output.", kScaleRange)});
}

void check_grouped_operands(const GroupedOperands& gemm) {
  check_output_scale("output_scale", gemm.output_scale, gemm.output.dtype);
  // The GEMM reads the codes of 16 values at a time.
  check_quantized_input(gemm.quantized_input, byte_size(gemm.bank.spec().weight.activation, 16));
  require_short_pitch(input_rows(gemm));
}

std::vector<int64_t> height_ranges(int64_t most) {
  std::vector<int64_t> heights{1, 8, 16, 32, 64, 128};
  std::erase_if(heights, [&](int64_t height) { return height >= most; });
  heights.push_back(std::min<int64_t>(most, 512));
  return heights;
}

GroupedGemms::GroupedGemms(const std::vector<BankGemmSpec>& specs, KernelList& kernels) {
  for (BankGemmSpec spec : specs) {
    spec.block_scaled = block_scaled_mma(spec.linear, kernels);
    gemms_.push_back({spec, kernels.device, gemms_.empty() ? nullptr : &gemms_.back()});
    gemms_.back().add_kernel(kernels);
  }
}

const BankGemm& GroupedGemms::gemm_for(int64_t groups, double mean_rows) const {
  return *std::find_if(gemms_.begin(), gemms_.end() - 1, [&](const BankGemm& gemm) {
    return groups <= gemm.load().groups && mean_rows <= gemm.load().mean_rows;
  });
}

std::string GroupedGemms::describe(int64_t rows) const {
  const int groups = static_cast<int>(std::clamp<int64_t>(rows, 1, gemms_.back().load().groups));
  return gemm::describe(gemm_for(groups, static_cast<double>(rows) / groups).tiling());
}

void GroupedGemms::launch(Launches& launches, const device::Routes& routes,
                          const GroupedOperands& operands, const GroupedOperands* partner) const {
  if (routes.groups == 0) return;
  gemm_for(routes.groups,
           std::min<double>(1.0 * routes.output_rows / routes.groups, routes.most_rows))
      .launch(launches, {.operands = operands,
                         .partner = partner,
                         .routes = routes,
                         .tickets = take_tickets(launches.workspace())});
}

void grouped_reference(const device::Routes& routes, const GroupedOperands& operands,
                       const Gate& gate) {
  const detail::PackedState& bank = operands.bank.backend();
  for (int index = 0; index < routes.groups; ++index) {
    const auto [matrix, rows, first_row, first_scale_row] = routes.check(routes.read(index));
    if (rows == 0) continue;
    LinearResult result{.weights = host_matrices(bank, matrix),
                        .gating = bank.spec.gating,
                        .gate = gate,
                        .output = operands.output.slice(0, first_row, first_row + rows),
                        .output_scale = operands.output_scale.value_or(1)};
    result.quantized_input.format = input_format(bank.spec);
    if (operands.bias.is_set()) result.bias = operands.bias.slice(0, matrix, matrix + 1);
    if (operands.alphas.is_set())
      result.alpha = static_cast<const float*>(operands.alphas.data)[matrix];
    std::vector<ExactLinear::Values> inputs(rows);
    for (int row = 0; row < rows; ++row) {
      inputs[row] =
          input_row(operands, routes.source(first_row + row), first_scale_row - first_row);
    }
    ExactLinear(result, std::move(inputs)).write_output();
  }
}

}  // namespace sluice
