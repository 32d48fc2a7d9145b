#include "plan/plan.hpp"

#include <utility>

#include "ops/linear/spec.hpp"
#include "ops/moe/input_rounder.hpp"
#include "ops/moe/one_token.hpp"
#include "ops/moe/schedule.hpp"
#include "ops/moe/workspace.hpp"
#include "ops/routing/router.hpp"
#include "runtime/vectors.hpp"
#include "weights/dequantizer.hpp"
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
                          !is_long, ", ", spec.shared_expert, ">(arguments)"));
  kernel.wants_l1 = is_long;
  return kernel;
}

void launch_buckets(Launches& launches, KernelId kernel, const device::Routes& routes,
                    const device::Slots& slots) {
  device::BucketArguments arguments{.slots = slots,
                                    .rows = const_cast<int*>(routes.rows),
                                    .offsets = const_cast<int*>(routes.offsets),
                                    .sources = const_cast<int*>(routes.sources),
                                    .status = routes.status,
                                    .experts = routes.groups,
                                    .top_k = routes.top_k};
  const int sms = launches.device().multiprocessors;
  const int blocks = std::min(device::divide_up(slots.count, 2 * device::kWarpSize), sms);
  launches.add(kernel, pdl_launch({blocks}, device::kBucketThreads), arguments);
}

void launch_spread(Launches& launches, KernelId kernel, const GroupedOperands& by_token,
                   const GroupedOperands& by_slot, const int* places, int64_t tokens) {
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
                        {grid.rows > 1 ? grid.row_stride : 0, grid.column_stride},
                        {scales.strides[0], scales.strides[1]},
                        static_cast<int>(grid.columns)};
  }
  launches.add(kernel, pdl_launch({tokens}, device::kSpreadThreads), arguments);
}

device::SumArguments sum_arguments(const MoeOperands& operands, const MoeWorkspace& workspace,
                                   const int* places) {
  const TensorView& residual = operands.residual;
  const TensorView& output = operands.output;
  const TensorView& shared = operands.shared_output;
  // Each of a token's blocks would read all of its input, while the others write.
  const bool would_race = operands.shared_gate.is_set() && output.data == operands.input.data;
  const int64_t blocks_per_token =
      would_race ? 1 : ceil_div(output.shape[1], device::kSumThreads * device::kFragmentSize);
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
  if (shared.is_set()) {
    arguments.shared = {.output = static_cast<const uint16_t*>(shared.data),
                        .gate = static_cast<const uint16_t*>(operands.shared_gate.data),
                        .input = static_cast<const uint16_t*>(operands.input.data),
                        .output_stride = shared.strides[0],
                        .input_stride = operands.input.strides[0]};
    arguments.aligned &= has_aligned_rows(shared, 16);
  }
  return arguments;
}

/// With `routing`, the routes that the caller has no use for lie in the workspace.
MoeOperands with_routes(MoeOperands operands, const MoeWorkspace& workspace) {
  if (!operands.ids.is_set()) operands.ids = workspace.ids;
  if (!operands.weights.is_set()) operands.weights = workspace.weights;
  return operands;
}

RoutingOperands routing_operands(const MoeOperands& o) {
  return {o.router_logits, o.selection_bias, o.ids, o.weights, o.routing_scale};
}

void check_routing(const MoeSpec& spec, const RoutingSpec& routing) {
  try {
    Router::check(routing);
  } catch (const Error& error) {
    fail(error.code(), "routing.", error.what());
  }
  require(slots_of(routing) == spec.top_k, "top_k: expected routing's top_k and shared experts, ",
          slots_of(routing), ", got ", spec.top_k);
  require(routing.experts + routing.shared_experts == spec.gate_up.matrices,
          "gate_up: expected routing's ", routing.experts + routing.shared_experts,
          " experts, shared ones included, got ", spec.gate_up);
}

}  // namespace

template <>
struct Op<MoeSpec> : OpOf<MoePlan> {
  static constexpr const char* kName = "MoePlan";

  static void check(const Spec& spec) {
    validate(spec.gate_up);
    validate(spec.down);
    const WeightSpec& first = spec.gate_up.weight;
    const WeightSpec& second = spec.down.weight;
    require(spec.gate_up.matrices <= device::kMaxExperts, "gate_up: expected at most ",
            device::kMaxExperts, " experts, got ", spec.gate_up);
    const bool is_gated = spec.gate.function != GateFunction::ReLU2;
    require((first.gating != Gating::None) == is_gated, "gate_up: expected a bank packed with ",
            is_gated ? "gating" : "no gating for ReLU2", ", got ", spec.gate_up);
    const int64_t inner = is_gated ? first.n / 2 : first.n;
    require(spec.down.matrices == spec.gate_up.matrices && second.n == first.k &&
                second.k == inner && second.gating == Gating::None,
            "down: expected ", spec.gate_up.matrices, " x ", Dims{first.k, inner},
            " with no gating, got ", spec.down);
    const DType type = row_type(spec);
    if (type != DType::BF16 && type != DType::F16) {
      fail(ErrorCode::Unsupported, "dtype: expected bf16 or f16, got ", type);
    }
    for (const auto& [name, weight] : {std::pair{"gate_up", first}, {"down", second}}) {
      require(takes_quantized_input(weight) || weight.activation == type, name,
              ": expected a bank packed for ", type, " or for quantised inputs, got ", weight);
    }
    require(
        !spec.quantized_input || (takes_quantized_input(first) && !takes_microscaled_input(first)),
        "quantized_input: expected a gate_up bank that takes FP8 or blockwise FP8, got ", first);
    require(!spec.given_inner_scale ||
                (takes_quantized_input(second) && input_format(second) == WeightFormat::FP8),
            "given_inner_scale: expected a down bank that takes FP8, got ", second);
    require_range("top_k", spec.top_k, 1, 32);
    require_row_capacity("max_tokens", spec.max_tokens, first);
    require_row_capacity("max_tokens * top_k", spec.max_tokens * spec.top_k, first);
    validate(LinearSpec{first, spec.max_tokens, type, spec.gate});
    if (spec.routing) check_routing(spec, *spec.routing);
  }
  static Symbols symbols(const Spec& spec) {
    const RoutingSpec routing = spec.routing.value_or(RoutingSpec{});
    return {{"gate_up", spec.gate_up},
            {"down", spec.down},
            {"dtype", row_type(spec)},
            {"experts", spec.down.matrices},
            {"hidden", spec.down.weight.n},
            {"gate_up_n", spec.gate_up.weight.n},
            {"top_k", spec.top_k},
            {"shared_expert", spec.shared_expert},
            {"quantized_input", spec.quantized_input},
            {"format", input_format(spec.gate_up.weight)},
            {"gate_up for e2m1", spec.gate_up.weight.activation == DType::E2M1},
            {"down for e2m1", spec.down.weight.activation == DType::E2M1},
            {"routing", spec.routing.has_value()},
            {"logits", routing.logits},
            {"columns", logit_columns(routing)},
            {"routed_experts", routing.experts},
            {"i32", DType::I32},
            {"tokens", size_up_to(spec.max_tokens)}};
  }
  static OperandTable table(const Operands& o) {
    return {
        reads("input", o.input, "dtype[tokens, hidden] | none with quantized_input",
              "Beside quantized_input, only shared_gate reads it.")
            .aligned(),
        reads(
            "ids", o.ids,
            "index[tokens, top_k] without routing | i32[tokens, top_k] with routing | none with "
            "routing",
            "-1 is an expert on another rank, and adds nothing. Nor does any other id that is not "
            "in the banks, which is a fault. With routing, it receives the choices.")
            .contiguous()
            .reads_i64()
            .written_with(o.router_logits),
        reads("weights", o.weights,
              "float[tokens, top_k] without routing | f32[tokens, top_k] with routing | none with "
              "routing",
              "With routing, it is written too.")
            .contiguous()
            .written_with(o.router_logits),
        reads("gate_up", o.gate_up, "gate_up", ""),
        reads("down", o.down, "down", ""),
        reads("gate_up_alphas", o.gate_up_alphas, "f32[experts] | none",
              "A factor for each expert."),
        reads("down_alphas", o.down_alphas, "f32[experts] | none", ""),
        reads("gate_up_bias", o.gate_up_bias, "float[experts, gate_up_n] | none", "").contiguous(),
        reads("down_bias", o.down_bias, "float[experts, hidden] | none", "").contiguous(),
        reads(
            "gate_up_input_scale", o.gate_up_input_scale,
            "f32[1] with gate_up for e2m1 | f32[] with gate_up for e2m1 | none",
            "The positive global scale of that bank's inputs. Block scales have no limits here, so "
            "it only shifts their grid: a factor, a divisor and none are equally accurate."),
        reads("down_input_scale", o.down_input_scale,
              "f32[1] with down for e2m1 | f32[] with down for e2m1 | none", "The same."),
        reads("residual", o.residual, "dtype[tokens, hidden] | none", ""),
        writes("output", o.output, "dtype[tokens, hidden]", "")
            .may_be("input")
            .may_be("residual")
            .may_be("shared_output"),
        reads("shared_output", o.shared_output, "dtype[tokens, hidden] with shared_expert", ""),
        reads("shared_gate", o.shared_gate, "dtype[hidden] with shared_expert | none",
              "The sigmoid of its dot product with a token's input multiplies shared_output.")
            .aligned(),
        reads("quantized_input", o.quantized_input, "format[tokens, hidden] with quantized_input",
              "As a LinearPlan's."),
        scalar("inner_scale", o.inner_scale,
               "With given_inner_scale: the gate's results are divided by it, and those past 448 "
               "saturate.",
               kScaleRange),
        reads("router_logits", o.router_logits, "logits[tokens, columns] with routing",
              "This and the rest are as in a RoutingPlan."),
        reads("selection_bias", o.selection_bias, "float[routed_experts] with routing | none", ""),
        scalar("routing_scale", o.routing_scale, "")};
  }
  static void check(const Spec& spec, const Operands& o) {
    require_short_pitch(spec.quantized_input ? o.quantized_input.codes : o.input);
    check_quantized_input(o.quantized_input, 1);
    require(o.input.is_set() || !o.shared_gate.is_set(),
            "input: expected one beside shared_gate, got none");
    require(o.inner_scale.has_value() == spec.given_inner_scale, "inner_scale: expected ",
            spec.given_inner_scale ? "one with given_inner_scale, got none"
                                   : "none without given_inner_scale, got one");
  }

  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    constexpr float kOne = 1;
    Carver carver = Carver::on_host();
    const MoeWorkspace workspace(spec, carver, o.output.shape[0], &kOne);
    const MoeOperands routed = with_routes(o, workspace);
    if (spec.routing) Router::reference(*spec.routing, routing_operands(routed));
    moe_reference(spec, routed, workspace, faults);
  }

  static std::vector<BuiltinKernel> packers(const Spec& spec) {
    std::vector<BuiltinKernel> all = pack_kernels(spec.gate_up.weight);
    all.push_back(pack_kernels(spec.down.weight).front());
    return all;
  }

  Op(const Spec& spec, KernelList& kernels)
      : Op(spec, kernels, OneTokenLayer::choose_tilings(spec, kernels.device)) {}
  /// See execute_with_tilings.
  Op(const Spec& spec, KernelList& kernels, const std::optional<OneTokenLayer::Tilings>& tilings)
      : schedule_(spec, kernels.device) {
    if (tilings) one_token_.emplace(spec, *tilings, kernels);
    if (spec.routing) router_.emplace(*spec.routing, kernels);
    short_sum_ = kernels.add(sum_kernel(spec, false));
    // The first two are for one token.
    for (BankGemm& each : std::span(schedule_.gemms).subspan(tilings ? 2 : 0))
      each.add_kernel(kernels);
    long_sum_ = kernels.add(sum_kernel(spec, true));
    buckets_ =
        kernels.add(entry_kernel("moe_buckets", "ops/moe/kernels/buckets.cuh", "BucketArguments",
                                 "kBucketThreads", "bucket_slots(arguments)"));
    spread_ = kernels.add(entry_kernel("moe_spread", "ops/moe/kernels/spread.cuh",
                                       "SpreadArguments", "kSpreadThreads",
                                       concat("spread_rows<", spec.top_k, ">(arguments)")));
    if (const auto rounding = rounding_of(spec, spec.gate_up, 1))
      input_quantizer_.emplace(*rounding, kernels);
    if (const auto rounding = rounding_of(spec, spec.down, 1))
      inner_quantizer_.emplace(*rounding, kernels);
  }

  void prepare(const Spec& spec, detail::PlanCore& plan) {
    if (spec.gate_up.weight.activation == DType::E2M1 ||
        spec.down.weight.activation == DType::E2M1 || spec.given_inner_scale)
      one_ = plan.constant(1);
  }

  MoeWorkspace workspace(const Spec& spec, Carver& carver, int64_t tokens) const {
    return {spec, carver, tokens, one_};
  }
  [[nodiscard]] std::string describe(const Spec& /*spec*/, int64_t tokens) const {
    if (one_token_ && tokens == 1) return one_token_->describe();
    const BankGemm* pair = &schedule_.gemms[2 * schedule_.range_of(tokens)];
    return concat(router_ ? "routing, then " : "", gemm::describe(pair[0].tiling()),
                  pair[0].quantizes_blocks() ? " to FP8" : "", ", then ",
                  gemm::describe(pair[1].tiling()));
  }

  void launch(const Spec& spec, const Operands& given, Launches& launches) const {
    const int64_t tokens = given.output.shape[0];
    const MoeWorkspace workspace = this->workspace(spec, launches.workspace(), tokens);
    const MoeOperands operands = with_routes(given, workspace);
    if (one_token_ && tokens == 1) {
      return one_token_->launch(operands, workspace,
                                {.sum = sum_arguments(operands, workspace, nullptr),
                                 .routing = router_ ? Router::arguments(routing_operands(operands))
                                                    : device::RoutingArguments{},
                                 .status = launches.faults()},
                                launches);
    }
    if (router_) router_->launch(routing_operands(operands), launches);
    launch_grouped(operands, workspace, launches);
  }

 private:
  void launch_grouped(const Operands& operands, const MoeWorkspace& workspace,
                      Launches& launches) const {
    const int64_t tokens = operands.output.shape[0];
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
    if (is_ahead) launch_buckets(launches, buckets_, routes(true), slots);
    if (is_ahead && input_quantizer_) {
      input_quantizer_->launch(launches, workspace.quantized_input, tokens, gate_up);
    }
    const bool spreads = schedule_.ranges[range].spreads;
    if (spreads) {
      const GroupedOperands by_token = std::exchange(gate_up, workspace.with_spread_input(gate_up));
      launch_spread(launches, spread_, by_token, gate_up, slots.places, tokens);
    }
    const BankGemm& first = schedule_.gemms[2 * range];
    const MatrixView& blocks = workspace.quantized_inner;
    if (first.quantizes_blocks()) gate_up.output = blocks.codes;
    first.launch(launches, {.operands = gate_up,
                            .routes = routes(!spreads),
                            .slots = slots,
                            .tickets = workspace.tickets[0],
                            .output_scales = first.quantizes_blocks() ? &blocks.scales : nullptr});

    GroupedOperands down = workspace.down(operands);
    const bool follows_quantizer = is_ahead && inner_quantizer_ && !first.quantizes_blocks();
    if (follows_quantizer) {
      inner_quantizer_->launch(launches, workspace.quantized_inner, slots.count, down);
    } else if (first.quantizes_blocks()) {
      down.input = {};
      down.quantized_input = blocks;
    }
    // The scheduler of such a GEMM reads its rows too, for their scales.
    const bool scales_rows = workspace.quantized_inner.format == WeightFormat::FP8;
    schedule_.gemms[2 * range + 1].launch(launches,
                                          {.operands = down,
                                           .routes = routes(false),
                                           .slots = slots,
                                           .routes_are_ready = !follows_quantizer && !scales_rows,
                                           .tickets = workspace.tickets[1]});
    const bool is_short = operands.output.size_bytes() * operands.ids.shape[1] < kLongSumBytes;
    const device::SumArguments sum = sum_arguments(operands, workspace, slots.places);
    launches.add(is_short ? short_sum_ : long_sum_,
                 pdl_launch({tokens * sum.blocks_per_token}, device::kSumThreads), sum);
  }

  MoeSchedule schedule_;
  std::optional<OneTokenLayer> one_token_;
  std::optional<Router> router_;
  KernelId short_sum_;
  KernelId long_sum_;
  KernelId buckets_;
  KernelId spread_;
  std::optional<InputRounder> input_quantizer_;
  std::optional<InputRounder> inner_quantizer_;
  const float* one_ = nullptr;
};

template class Plan<MoeSpec, MoeOperands>;

void execute_with_tilings(const Stream& stream, const MoeSpec& spec,
                          const std::optional<OneTokenLayer::Tilings>& tilings,
                          const MoeOperands& operands) {
  const detail::PlanState<MoeSpec> plan(stream, spec, tilings);
  plan.execute(stream, plan.contract, operands);
}

}  // namespace sluice
