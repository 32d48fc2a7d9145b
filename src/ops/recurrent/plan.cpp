#include "plan/plan.hpp"

#include "ops/attention/batch.hpp"
#include "ops/recurrent/reference.hpp"
#include "ops/recurrent/schedule.hpp"

namespace sluice {

template <>
struct Op<RecurrentSpec> : OpOf<RecurrentPlan>, recurrent::Schedule {
  static constexpr const char* kName = "RecurrentPlan";
  using Schedule::Schedule;

  static void check(const Spec& spec) {
    require_range("rule", static_cast<int>(spec.rule), 0, static_cast<int>(Recurrence::Mamba2));
    require_range("norm", static_cast<int>(spec.norm), 0, static_cast<int>(GatedNorm::AfterSilu));
    require_range("key_heads", spec.key_heads, 1, 1024);
    require_range("heads", spec.heads, 1, 1024);
    require(spec.heads % spec.key_heads == 0, "heads: expected a multiple of the ", spec.key_heads,
            " key_heads, got ", spec.heads);
    const auto require_dim = [](const char* name, int64_t dim, int64_t most) {
      require(dim >= 8 && dim <= most && dim % 8 == 0, name, ": expected a multiple of 8 up to ",
              most, ", got ", dim);
    };
    require_dim("key_dim", spec.key_dim, spec.rule == Recurrence::Mamba2 ? 256 : 128);
    require_dim("value_dim", spec.value_dim, spec.key_dim > 128 ? 128 : 256);
    attention::require_max_tokens(spec.max_tokens, spec.heads);
    require_range("max_batch", spec.max_batch, 1, recurrent::kMostBatch);
    require(spec.conv_width == 0 ||
                (spec.conv_width >= 2 && spec.conv_width <= recurrent::kMostConvWidth),
            "conv_width: expected 0, or 2 to ", recurrent::kMostConvWidth, ", got ",
            spec.conv_width);
    const int width = recurrent::shape_of(spec).norm_width();
    require(width <= 16384, "norm: expected at most 16384 values for each key head, got ", width);
    attention::require_types(spec.dtype, {});
    require(spec.state == DType::F32 || spec.state == DType::BF16,
            "state: expected f32 or bf16, got ", spec.state);
  }
  static Symbols symbols(const Spec& spec) {
    const bool is_mamba = spec.rule == Recurrence::Mamba2;
    const int64_t width = spec.heads * spec.value_dim;
    return {{"dtype", spec.dtype},
            {"state", spec.state},
            {"heads", spec.heads},
            {"key_dim", spec.key_dim},
            {"value_dim", spec.value_dim},
            {"channels", spec.channels()},
            {"width", width},
            {"decays", spec.heads * (spec.rule == Recurrence::Kda ? spec.key_dim : 1)},
            {"conv_width", spec.conv_width},
            {"history", std::max<int64_t>(spec.conv_width - 1, 0)},
            {"norm", int64_t{spec.norm != GatedNorm::Off}},
            {"norm_weights", spec.norm == GatedNorm::AfterSilu ? width : spec.value_dim},
            {"activated", int64_t{spec.activated}},
            {"Mamba2", int64_t{is_mamba}},
            {"tokens", size_up_to(spec.max_tokens)},
            {"batch", AtMost{spec.max_batch}}};
  }
  static OperandTable table(const Operands& o) {
    return recurrent::with_batch(
        o,
        {reads("input", o.input, "dtype[tokens, channels]",
               "The heads of q, k and v side by side; for Mamba2, of x, B and C.")
             .aligned(),
         reads("decay", o.decay, "float[tokens, decays]",
               "a, or Mamba2's dt: one for each head, or for KDA each key channel of each head."),
         reads("beta", o.beta,
               "float[tokens, heads] without Mamba2 | float[tokens, heads] with activated",
               "b, before its sigmoid."),
         reads("a_log", o.a_log, "float[heads] without activated", ""),
         reads("dt_bias", o.dt_bias, "float[decays] without activated", ""),
         reads("skip", o.skip, "float[heads] with Mamba2 | none", "D."),
         reads("conv_weight", o.conv_weight, "float[channels, conv_width] with conv_width",
               "The newest input's is last."),
         reads("conv_bias", o.conv_bias, "float[channels] with conv_width | none", ""),
         reads("gate", o.gate, "dtype[tokens, width] with norm", "z.").aligned(),
         reads("norm_weight", o.norm_weight, "float[norm_weights] with norm",
               "Of value_dim, or for AfterSilu of the output's width."),
         writes("state", o.state, "state[pool, heads, value_dim, key_dim]", "Read, and updated.")
             .aligned(),
         writes("conv_state", o.conv_state, "dtype[pool, history, channels] with conv_width",
                "The last conv_width - 1 inputs, oldest first.")
             .aligned(),
         writes("output", o.output, "dtype[tokens, width]", "The heads' values side by side.")
             .aligned(),
         scalar("scale", o.scale, "Of queries. By default 1 / sqrt(key_dim), or 1 for Mamba2.",
                kFinite),
         scalar("beta_scale", o.beta_scale, "A factor on beta, which is 2 in OLMo.", kFinite),
         scalar("decay_bound", o.decay_bound,
                "Makes the log decay -decay_bound * sigmoid(exp(a_log) * (a + dt_bias)).",
                kScaleRange),
         scalar("min_step", o.min_step, "Clamps softplus(a + dt_bias).", kFromZero),
         scalar("max_step", o.max_step, "The same from above.", kFromZero),
         scalar("epsilon", o.epsilon, "Of the gated norm.", kFromZero),
         scalar("max_query_length", o.max_query_length,
                "A promise about query_starts. Up to 8, the call is one kernel.", kFromOne)});
  }
  static void check(const Spec& spec, const Operands& o) {
    attention::require_equal_shares("input", o.input, o.slots.shape[0], o.query_starts,
                                    o.max_query_length);
    require(o.max_step.value_or(o.min_step) >= o.min_step, "max_step: expected at least min_step, ",
            o.min_step, ", got ", o.max_step.value_or(0));
    require(!spec.activated || (!o.decay_bound && !o.max_step && o.min_step == 0),
            "decay_bound, min_step and max_step: expected none with activated gates, got one");
  }
  static int64_t size(const Spec& /*spec*/, const Operands& o) {
    const bool has_chunks =
        recurrent::most_tokens(o, o.max_query_length) > device::recurrent::kMostSteps;
    return has_chunks ? o.input.shape[0] : 0;
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    recurrent::reference(spec, o, faults);
  }
};

template class Plan<RecurrentSpec, RecurrentOperands>;

}  // namespace sluice
