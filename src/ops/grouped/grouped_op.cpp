#include "ops/grouped/grouped_op.hpp"

namespace sluice {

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
                reads(prefix + "bias", gemm.bias, "float[matrices, n] | none", "").contiguous()});
}

void check_grouped_input(const GroupedOperands& gemm) {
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
  for (const BankGemmSpec& spec : specs) {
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

}  // namespace sluice
