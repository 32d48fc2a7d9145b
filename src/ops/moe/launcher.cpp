#include "ops/moe/launcher.hpp"

#include <utility>

#include "formats/host_matrix.hpp"
#include "ops/linear/spec.hpp"
#include "ops/moe/kernels/arguments.cuh"
#include "ops/moe/spec.hpp"
#include "plan/core.hpp"
#include "runtime/vectors.hpp"
#include "weights/pack/packed_state.hpp"
#include "weights/stored/kernels/fragments.cuh"
#include "weights/stored/stored.hpp"

namespace sluice {
namespace {

/// From so many bytes of partial results on, the sum gains more from L1 than from an early start.
constexpr int64_t kLongSumBytes = 16 << 20;

BuiltinKernel sum_kernel(const MoeSpec& spec, bool is_long) {
  BuiltinKernel kernel =
      entry_kernel("moe_sum", "ops/moe/kernels/sum.cuh", "SumArguments", "kSumThreads",
                   concat("sum_slots<", element_type(row_type(spec)), ", ", spec.top_k, ", ",
                          !is_long, ">(arguments)"));
  kernel.wants_l1 = is_long;
  return kernel;
}

}  // namespace

MoeLauncher::MoeLauncher(const MoeSpec& spec, KernelList& kernels)
    : schedule_(spec, kernels.device), short_sum_(kernels.add(sum_kernel(spec, false))) {
  for (BankGemm& each : schedule_.gemms) each.add_kernel(kernels);
  long_sum_ = kernels.add(sum_kernel(spec, true));
  buckets_ =
      kernels.add(entry_kernel("moe_buckets", "ops/moe/kernels/buckets.cuh", "BucketArguments",
                               "kBucketThreads", "bucket_slots(arguments)"));
  spread_ = kernels.add(entry_kernel("moe_spread", "ops/moe/kernels/spread.cuh", "SpreadArguments",
                                     "kSpreadThreads",
                                     concat("spread_rows<", spec.top_k, ">(arguments)")));
  if (const auto rounding = rounding_of(spec, spec.gate_up, 1))
    input_quantizer_.emplace(*rounding, kernels);
  if (const auto rounding = rounding_of(spec, spec.down, 1))
    inner_quantizer_.emplace(*rounding, kernels);
}

void MoeLauncher::prepare(const MoeSpec& spec, detail::PlanCore& plan) {
  if (spec.gate_up.weight.activation == DType::E2M1 || spec.down.weight.activation == DType::E2M1)
    one_ = plan.constant(1);
}

std::string MoeLauncher::describe(const MoeSpec& /*spec*/, int64_t tokens) const {
  const BankGemm* pair = &schedule_.gemms[2 * schedule_.range_of(tokens)];
  return concat(gemm::describe(pair[0].tiling()), ", then ", gemm::describe(pair[1].tiling()));
}

void MoeLauncher::launch(const MoeSpec& spec, const MoeOperands& operands,
                         Launches& launches) const {
  const int64_t tokens = operands.input.shape[0];
  const MoeWorkspace workspace = this->workspace(spec, launches.workspace(), tokens);
  const size_t range = schedule_.range_of(tokens);
  const Bucketing bucketing = schedule_.ranges[range].bucketing;
  const device::Slots slots{
      indices_of(operands.ids),
      bucketing == Bucketing::None ? nullptr : static_cast<int*>(workspace.places.data),
      static_cast<int>(operands.ids.size())};
  const auto routes = [&](bool gathers) {
    device::Routes routes = workspace.sorted_routes(operands, launches.faults(), gathers);
    if (bucketing != Bucketing::None) return routes;
    routes.indices = slots.ids;
    routes.rows = routes.offsets = routes.sources = nullptr;
    routes.groups = slots.count;
    routes.most_rows = 1;
    return routes;
  };
  const bool is_ahead = bucketing == Bucketing::Ahead;

  GroupedOperands gate_up = workspace.gate_up(operands);
  if (is_ahead) launch_buckets(launches, routes(true), slots);
  if (is_ahead && input_quantizer_) {
    input_quantizer_->launch(launches, workspace.quantized_input, tokens, gate_up);
  }
  const bool spreads = schedule_.ranges[range].spreads;
  if (spreads) {
    const GroupedOperands by_token = std::exchange(gate_up, workspace.with_spread_input(gate_up));
    launch_spread(launches, by_token, gate_up, slots.places, tokens);
  }
  schedule_.gemms[2 * range].launch(launches, {.operands = gate_up,
                                               .routes = routes(!spreads),
                                               .slots = slots,
                                               .tickets = workspace.tickets[0]});

  GroupedOperands down = workspace.down(operands);
  const bool follows_quantizer = is_ahead && inner_quantizer_;
  if (follows_quantizer) {
    inner_quantizer_->launch(launches, workspace.quantized_inner, slots.count, down);
  }
  // The scheduler of such a GEMM reads its rows too, for their scales.
  const bool scales_rows = workspace.quantized_inner.format == WeightFormat::FP8;
  schedule_.gemms[2 * range + 1].launch(launches,
                                        {.operands = down,
                                         .routes = routes(false),
                                         .slots = slots,
                                         .routes_are_ready = !follows_quantizer && !scales_rows,
                                         .tickets = workspace.tickets[1]});
  launch_sum(launches, operands, workspace, slots.places);
}

void MoeLauncher::launch_buckets(Launches& launches, const device::Routes& routes,
                                 const device::Slots& slots) const {
  device::BucketArguments arguments{.slots = slots,
                                    .rows = const_cast<int*>(routes.rows),
                                    .offsets = const_cast<int*>(routes.offsets),
                                    .sources = const_cast<int*>(routes.sources),
                                    .status = routes.status,
                                    .experts = routes.groups,
                                    .top_k = routes.top_k};
  const int sms = launches.device().multiprocessors;
  const int blocks = std::min(device::divide_up(slots.count, 2 * device::kWarpSize), sms);
  launches.add(buckets_, pdl_launch({blocks}, device::kBucketThreads), arguments);
}

void MoeLauncher::launch_spread(Launches& launches, const GroupedOperands& by_token,
                                const GroupedOperands& by_slot, const int* places,
                                int64_t tokens) const {
  const TensorView& source = input_rows(by_token);
  const TensorView& target = input_rows(by_slot);
  const auto units = [&](int64_t count) { return byte_size(source.dtype, count) / 16; };
  device::SpreadArguments arguments{.places = places,
                                    .values = {source.data,
                                               target.data,
                                               {units(source.strides[0]), 1},
                                               {units(target.strides[0]), 1},
                                               static_cast<int>(units(source.shape[1]))}};
  if (const TensorView& scales = by_slot.quantized_input.scales; scales.is_set()) {
    const ScaleGrid grid = scale_grid(by_token.quantized_input);
    arguments.scales = {by_token.quantized_input.scales.data,
                        scales.data,
                        {grid.row_stride, grid.column_stride},
                        {scales.strides[0], scales.strides[1]},
                        static_cast<int>(grid.columns)};
  }
  launches.add(spread_, pdl_launch({tokens}, device::kSpreadThreads), arguments);
}

void MoeLauncher::launch_sum(Launches& launches, const MoeOperands& operands,
                             const MoeWorkspace& workspace, const int* places) const {
  const TensorView& residual = operands.residual;
  const TensorView& output = operands.output;
  const int64_t blocks_per_token =
      ceil_div(output.shape[1], device::kSumThreads * device::kFragmentSize);
  device::SumArguments arguments{.ids = indices_of(operands.ids),
                                 .places = places,
                                 .weights = operands.weights.data,
                                 .partials = static_cast<const uint16_t*>(workspace.partials.data),
                                 .residual = static_cast<const uint16_t*>(residual.data),
                                 .output = static_cast<uint16_t*>(output.data),
                                 .partial_stride = workspace.partials.strides[0],
                                 .residual_stride = residual.is_set() ? residual.strides[0] : 0,
                                 .output_stride = output.strides[0],
                                 .hidden = static_cast<int>(output.shape[1]),
                                 .experts = static_cast<int>(workspace.rows.size()),
                                 .blocks_per_token = static_cast<int>(blocks_per_token),
                                 .weight_type = float_type(operands.weights.dtype),
                                 .aligned = has_aligned_rows(output, 16) &&
                                            (!residual.is_set() || has_aligned_rows(residual, 16))};
  launches.add(output.size_bytes() * operands.ids.shape[1] < kLongSumBytes ? short_sum_ : long_sum_,
               pdl_launch({output.shape[0] * blocks_per_token}, device::kSumThreads), arguments);
}

}  // namespace sluice
