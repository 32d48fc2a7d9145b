#include "ops/grouped/bank_gemm.hpp"

#include "gemm/gemm.hpp"
#include "ops/linear/schedule.hpp"
#include "ops/linear/spec.hpp"
#include "weights/pack/packed_state.hpp"

namespace sluice {
namespace {

using device::Feed;

bool converts(const gemm::GroupedTypes& types) {
  return types.inputs != gemm::GroupedTypes{}.inputs;
}

void add_conversion(gemm::GroupedTypes& types, const WeightSpec& weight) {
  if (weight.act_order) {
    types.inputs = "ReorderedInputs";
  } else if (takes_microscaled_input(weight)) {
    types.inputs = concat("WidenedInputs<StoredFormat{", static_cast<int>(weight.format), "}>");
  } else {
    return;
  }
  types.headers.emplace_back("ops/grouped/kernels/conversions.cuh");
}

}  // namespace

device::GemmArguments bank_arguments(const LinearSpec& spec, const device::Tiling& tiling,
                                     const GroupedOperands& operands) {
  const auto& [input, quantized_input, bank, alphas, bias, output, output_scale] = operands;
  gemm::GemmCall call{.weight = bank.backend().packed,
                      .input = input_rows(operands),
                      .output = output,
                      .bias = bias.is_set() ? &bias : nullptr,
                      .alphas = static_cast<const float*>(alphas.data),
                      .bias_in_halves = spec.weight.gating == Gating::Halves,
                      .gate_limit = spec.gate.value_or(Gate{}).limit,
                      .output_scale = output_scale.value_or(1)};
  if (input.is_set()) {
    call.input_global_scale = static_cast<const float*>(quantized_input.global_scale.data);
  } else {
    add_input_scales(call, quantized_input);
  }
  return gemm::gemm_arguments(tiling, call);
}

void require_row_capacity(const char* field, int64_t rows, const WeightSpec& weight) {
  require_count(field, rows, 25);
  require(rows * std::max(weight.n, weight.k) <= int64_t{1} << 37, field,
          ": expected at most 2^37 values in all, got ", rows, " rows for ", weight);
}

void require_short_pitch(const TensorView& input) {
  require(input.shape[0] <= 1 || byte_size(input.dtype, input.strides[0]) >> 32 == 0,
          "input: expected a row stride under 2^32 bytes, got strides ", input.strides);
}

BankGemm::BankGemm(BankGemmSpec spec, const DeviceProperties& device, const BankGemm* like)
    : spec_(std::move(spec)),
      problem_(problem_of(spec_.linear, device, spec_.block_scaled)),
      sms_(device.multiprocessors) {
  if (!converts(spec_.types) && !spec_.has_widened_inputs)
    add_conversion(spec_.types, spec_.linear.weight);
  problem_.rows = static_cast<int>(spec_.linear.max_rows);
  problem_.feed = converts(spec_.types) ? Feed::Converted
                  : spec_.gathers       ? Feed::Gathered
                                        : Feed::Contiguous;
  problem_.may_stage_output =
      spec_.linear.weight.gating == Gating::None && bit_width(output_type(spec_.linear)) == 16;
  problem_.scratch_bytes = spec_.scratch_bytes;
  const device::Tiling known = like != nullptr ? like->tiling() : device::Tiling{};
  schedule_ = spec_.schedule ? *spec_.schedule
                             : gemm::choose_grouped_schedule(problem_, spec_.load, device, known);
  if (spec_.may_quantize_blocks && !spec_.schedule)
    schedule_.tiling = gemm::with_block_fp8_output(tiling(), device).value_or(tiling());
}

void BankGemm::add_kernel(KernelList& kernels) {
  kernel_ = kernels.add(gemm::grouped_kernel(tiling(), gemm_types(spec_.linear), spec_.types));
}

void BankGemm::launch(Launches& launches, const BankCall& call) const {
  const device::Tiling& tiling = schedule_.tiling;
  const device::Routes& routes = call.routes;
  device::GroupedArguments arguments{.sides = {bank_arguments(spec_.linear, tiling, call.operands)},
                                     .routes = routes,
                                     .slots = call.slots,
                                     .tickets = schedule_.draws_tickets ? call.tickets : nullptr,
                                     .routes_are_ready = call.routes_are_ready};
  arguments.sides[0].pacing.early = call.routes_are_ready ? tiling.stages : 0;
  if (const TensorView* scales = call.output_scales) {
    arguments.sides[0].output_scales = static_cast<float*>(scales->data);
    arguments.sides[0].output_scale_stride = scales->strides[1];
  }
  const int sides = call.partner != nullptr ? 2 : 1;
  if (sides == 2) arguments.sides[1] = bank_arguments(spec_.linear, tiling, *call.partner);

  // More tiles than that come only from groups that overlap, and only take longer.
  const int64_t row_tiles = std::min(
      routes.groups * ceil_div(routes.most_rows, tiling.rows),
      std::min<int64_t>(routes.groups + routes.output_rows / tiling.rows, routes.output_rows));
  const int64_t tiles = row_tiles * ceil_div(spec_.linear.weight.n, tiling.channels());
  const int room = sms_ * schedule_.own_blocks;
  const int threads = schedule_.own_blocks > 1
                          ? tiling.threads()
                          : gemm::threads_with_padding(tiling, launches.registers(kernel_));
  const int64_t blocks = std::max<int64_t>(std::min<int64_t>(tiles, room / sides), 1);
  const int shared_bytes = tiling.shared_bytes() + spec_.scratch_bytes;
  launches.add(kernel_, pdl_launch({blocks, sides}, threads, shared_bytes), arguments);
}

}  // namespace sluice
