#include "plan/plan.hpp"

#include <utility>

#include "ops/linear/spec.hpp"
#include "ops/moe/kernels/arguments.cuh"
#include "ops/moe/schedule.hpp"
#include "ops/moe/workspace.hpp"
#include "ops/quantize/quantizer.hpp"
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

void launch_sum(Launches& launches, KernelId kernel, const MoeOperands& operands,
                const MoeWorkspace& workspace, const int* places) {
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
  launches.add(kernel, pdl_launch({output.shape[0] * blocks_per_token}, device::kSumThreads),
               arguments);
}

}  // namespace

/// Quantises a GEMM's rows ahead of it, in a launch of their own. NVFP4 rows become bf16, which
/// holds them with scales beyond e4m3's range.
class InputRounder {
 public:
  InputRounder(const QuantizeSpec& spec, KernelList& kernels) {
    if (spec.format == WeightFormat::NVFP4) {
      to_fp4_ = kernels.add(
          quantize_kernel("moe_round", "ops/moe/kernels/rounded_inputs.cuh", "kQuantizeThreads",
                          concat("round_rows_to_fp4<", element_type(spec.input), ">")));
    } else {
      quantizer_.emplace(spec, kernels);
    }
  }

  /// Rounds the first rows of the GEMM's input into `room`, and makes that its input.
  void launch(Launches& launches, const MatrixView& room, int64_t rows,
              GroupedOperands& operands) const {
    const TensorView input = operands.input.slice(0, 0, rows);
    if (quantizer_) {
      quantizer_->launch(launches, input, slice_rows(room, 0, rows));
      operands.quantized_input = room;
      operands.input = {};
      return;
    }
    const TensorView& global = operands.quantized_input.global_scale;
    device::QuantizeArguments arguments{
        .input = static_cast<const uint8_t*>(input.data),
        .codes = static_cast<uint8_t*>(room.codes.data),
        .tensor_scale = static_cast<float*>(global.data),
        .input_pitch = byte_size(input.dtype, input.strides[0]),
        .code_pitch = byte_size(room.codes.dtype, room.codes.strides[0]),
        .rows = static_cast<int>(rows),
        .k = static_cast<int>(input.shape[1]),
        .aligned = true};
    launches.add(to_fp4_, cover_rows(rows, arguments.k / device::kRun, device::kQuantizeThreads),
                 arguments);
    operands.input = room.codes;
  }

 private:
  std::optional<Quantizer> quantizer_;
  KernelId to_fp4_{};
};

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
  }
  static Symbols symbols(const Spec& spec) {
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
            {"tokens", size_up_to(spec.max_tokens)}};
  }
  static OperandTable table(const Operands& o) {
    return {
        reads("input", o.input, "dtype[tokens, hidden] | none with quantized_input",
              "Beside quantized_input, only shared_gate reads it.")
            .aligned(),
        reads(
            "ids", o.ids, "index[tokens, top_k]",
            "-1 is an expert on another rank, and adds nothing. Nor does any other id that is not "
            "in the banks, which is a fault.")
            .contiguous()
            .reads_i64(),
        reads("weights", o.weights, "float[tokens, top_k]", "").contiguous(),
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
               kScaleRange)};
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
    moe_reference(spec, o, {spec, carver, o.output.shape[0], &kOne}, faults);
  }

  static std::vector<BuiltinKernel> packers(const Spec& spec) {
    std::vector<BuiltinKernel> all = pack_kernels(spec.gate_up.weight);
    all.push_back(pack_kernels(spec.down.weight).front());
    return all;
  }

  Op(const Spec& spec, KernelList& kernels)
      : schedule_(spec, kernels.device), short_sum_(kernels.add(sum_kernel(spec, false))) {
    for (BankGemm& each : schedule_.gemms) each.add_kernel(kernels);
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
    const BankGemm* pair = &schedule_.gemms[2 * schedule_.range_of(tokens)];
    return concat(gemm::describe(pair[0].tiling()), pair[0].quantizes_blocks() ? " to FP8" : "",
                  ", then ", gemm::describe(pair[1].tiling()));
  }

  void launch(const Spec& spec, const Operands& operands, Launches& launches) const {
    const int64_t tokens = operands.output.shape[0];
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
    launch_sum(launches, is_short ? short_sum_ : long_sum_, operands, workspace, slots.places);
  }

 private:
  MoeSchedule schedule_;
  KernelId short_sum_;
  KernelId long_sum_;
  KernelId buckets_;
  KernelId spread_;
  std::optional<InputRounder> input_quantizer_;
  std::optional<InputRounder> inner_quantizer_;
  const float* one_ = nullptr;
};

template class Plan<MoeSpec, MoeOperands>;

}  // namespace sluice
