#include "ops/grouped/bank_gemm.hpp"

#include "ops/linear/checks.hpp"
#include "ops/linear/input_scales.hpp"
#include "ops/linear/schedule.hpp"
#include "runtime/cuda/launch.hpp"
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

device::GemmArguments side_arguments(cuda::Submission& submission, const LinearSpec& spec,
                                     const device::Tiling& tiling,
                                     const GroupedOperands& operands) {
  const auto& [input, quantized_input, bank, alphas, bias, output] = operands;
  for (const auto* owner :
       {&input.owner, &bank.backend().owner, &alphas.owner, &bias.owner, &output.owner}) {
    submission.use(*owner);
  }
  for_each_part(quantized_input, [&](const char*, const TensorView& part) {
    if (!part.device.is_host()) submission.use(part.owner);
  });
  gemm::GemmCall call{.weight = bank.backend().packed,
                      .input = input_rows(operands),
                      .output = output,
                      .bias = bias.is_set() ? &bias : nullptr,
                      .alphas = static_cast<const float*>(alphas.data),
                      .bias_in_halves = spec.weight.gating == Gating::Halves,
                      .gate_limit = spec.gate.value_or(Gate{}).limit};
  if (input.is_set()) {
    call.input_global_scale = static_cast<const float*>(quantized_input.global_scale.data);
  } else {
    add_input_scales(call, quantized_input);
  }
  return gemm::gemm_arguments(tiling, call);
}

}  // namespace

BankGemm::BankGemm(BankGemmSpec spec, const DeviceProperties& device, const BankGemm* like)
    : spec_(std::move(spec)),
      problem_(problem_of(spec_.linear, device)),
      multiprocessors_(device.multiprocessors) {
  require_supported(device);
  if (!converts(spec_.types) && !spec_.has_widened_inputs)
    add_conversion(spec_.types, spec_.linear.weight);
  problem_.rows = static_cast<int>(spec_.linear.max_rows);
  problem_.feed = converts(spec_.types) ? Feed::Converted
                  : spec_.gathers       ? Feed::Gathered
                                        : Feed::Contiguous;
  problem_.may_stage_output =
      spec_.linear.weight.gating == Gating::None && output_type(spec_.linear) != DType::F32;
  problem_.scratch_bytes = spec_.scratch_bytes;
  const device::Tiling known = like != nullptr ? like->tiling() : device::Tiling{};
  schedule_ = spec_.schedule ? *spec_.schedule
                             : gemm::choose_grouped_schedule(problem_, spec_.load, device, known);
}

std::vector<BuiltinKernel> BankGemm::kernels(const std::vector<BankGemm>& products) {
  std::vector<BuiltinKernel> kernels;
  kernels.reserve(products.size());
  for (const BankGemm& product : products) {
    kernels.push_back(gemm::grouped_kernel(product.tiling(), gemm_types(product.spec_.linear),
                                           product.spec_.types));
  }
  return kernels;
}

void BankGemm::load(const Stream& stream, std::vector<BankGemm>& products) {
  cuda::ContextState& context = cuda::StreamState::of(stream).state();
  const std::vector<CUfunction> functions = load_builtins(context, kernels(products));
  const TensorView tickets = stream.allocate(DType::I64, {std::ssize(products), 2});
  stream.fill_bytes(tickets, 0);
  for (int64_t index = 0; index < std::ssize(products); ++index) {
    BankGemm& product = products[index];
    product.kernel_ = functions[index];
    product.threads_ = product.schedule_.own_blocks > 1
                           ? product.tiling().threads()
                           : gemm::threads_with_padding(context, product.tiling(), product.kernel_);
    if (product.schedule_.draws_tickets) product.tickets_ = tickets.slice(0, index, index + 1);
  }
}

void BankGemm::launch(cuda::Submission& submission, const BankCall& call) const {
  const device::Tiling& tiling = schedule_.tiling;
  const device::Routes& routes = call.routes;
  submission.use(tickets_.owner);
  device::GroupedArguments arguments{
      .sides = {side_arguments(submission, spec_.linear, tiling, call.operands)},
      .routes = routes,
      .slots = call.slots,
      .tickets = static_cast<unsigned long long*>(tickets_.data),
      .routes_are_ready = call.routes_are_ready};
  arguments.sides[0].pacing.early = call.routes_are_ready ? tiling.stages : 0;
  const int sides = call.partner != nullptr ? 2 : 1;
  if (sides == 2)
    arguments.sides[1] = side_arguments(submission, spec_.linear, tiling, *call.partner);

  // More tiles than that come only from groups that overlap, and only take longer.
  const int64_t row_tiles = std::min(
      routes.groups * ceil_div(routes.most_rows, tiling.rows),
      std::min<int64_t>(routes.groups + routes.output_rows / tiling.rows, routes.output_rows));
  const int64_t tiles = row_tiles * ceil_div(spec_.linear.weight.n, tiling.channels());
  const int room = multiprocessors_ * schedule_.own_blocks;
  cuda::launch_with(
      submission, kernel_,
      {.grid = {static_cast<uint32_t>(std::max<int64_t>(std::min<int64_t>(tiles, room / sides), 1)),
                static_cast<uint32_t>(sides)},
       .block = {static_cast<uint32_t>(threads_)},
       .shared_bytes = static_cast<uint32_t>(tiling.shared_bytes() + spec_.scratch_bytes),
       .dependent = true},
      arguments);
}

}  // namespace sluice
