#include "plan/plan.hpp"
#include "ops/linear/spec.hpp"
#include "ops/moe/kernels/arguments.cuh"
#include "ops/moe/launcher.hpp"
#include "ops/moe/reference.hpp"
#include "ops/moe/spec.hpp"
#include "weights/pack/packed_state.hpp"

namespace sluice {

template <>
struct Op<MoeSpec> : OpOf<MoePlan> {
  static constexpr const char* kName = "MoePlan";
  using MoeLauncher::MoeLauncher;

  static void check(const Spec& spec) {
    validate(spec.gate_up);
    validate(spec.down);
    const WeightSpec& first = spec.gate_up.weight;
    const WeightSpec& second = spec.down.weight;
    require(spec.gate_up.matrices <= device::kMaxExperts, "gate_up: expected at most ",
            device::kMaxExperts, " experts, got ", spec.gate_up);
    require(first.gating != Gating::None, "gate_up: expected a bank packed with gating, got ",
            spec.gate_up);
    require(spec.down.matrices == spec.gate_up.matrices && second.n == first.k &&
                second.k == first.n / 2 && second.gating == Gating::None,
            "down: expected ", spec.gate_up.matrices, " x ", Dims{first.k, first.n / 2},
            " with no gating, got ", spec.down);
    const DType type = row_type(spec);
    if (type != DType::BF16 && type != DType::F16) {
      fail(ErrorCode::Unsupported, "dtype: expected bf16 or f16, got ", type);
    }
    for (const auto& [name, weight] : {std::pair{"gate_up", first}, {"down", second}}) {
      require(takes_quantized_input(weight) || weight.activation == type, name,
              ": expected a bank packed for ", type, " or for quantised inputs, got ", weight);
    }
    require(spec.top_k >= 1 && spec.top_k <= 32, "top_k: expected 1 to 32, got ", spec.top_k);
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
            {"gate_up for e2m1", spec.gate_up.weight.activation == DType::E2M1},
            {"down for e2m1", spec.down.weight.activation == DType::E2M1},
            {"tokens", size_up_to(spec.max_tokens)}};
  }
  static OperandTable table(const Operands& o) {
    return {
        reads("input", o.input, "dtype[tokens, hidden]", "").aligned(),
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
        writes("output", o.output, "dtype[tokens, hidden]", "").may_be("input").may_be("residual")};
  }
  static void check(const Spec& /*spec*/, const Operands& o) { require_short_pitch(o.input); }

  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    constexpr float kOne = 1;
    Carver carver = Carver::on_host();
    moe_reference(spec, o, {spec, carver, o.input.shape[0], &kOne}, faults);
  }

  static std::vector<BuiltinKernel> packers(const Spec& spec) {
    std::vector<BuiltinKernel> all = pack_kernels(spec.gate_up.weight);
    all.push_back(pack_kernels(spec.down.weight).front());
    return all;
  }
};

template class Plan<MoeSpec, MoeOperands>;

}  // namespace sluice
