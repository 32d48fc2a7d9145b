#include "plan/plan.hpp"

#include <cmath>

#include "ops/attention/batch.hpp"
#include "ops/merge_attention/kernels/arguments.cuh"
#include "runtime/vectors.hpp"
#include "sluice/formats/numbers.hpp"
#include "sluice/ops/merge_attention.hpp"
#include "weights/dequantizer.hpp"

namespace sluice::merge_attention {
namespace {

using device::merge_attention::Arguments;
using device::merge_attention::Results;

Results results_of(const TensorView& outputs, const TensorView& lses) {
  const int tokens = outputs.rank() - 3;
  return {static_cast<uint8_t*>(outputs.data),
          static_cast<uint8_t*>(lses.data),
          pitch_of(outputs, 0),
          pitch_of(outputs, tokens),
          pitch_of(outputs, tokens + 1),
          lses.is_set() ? pitch_of(lses, 0) : 0,
          lses.is_set() ? pitch_of(lses, tokens) : 0};
}

Arguments arguments_of(const MergeAttentionOperands& o) {
  return {.first = results_of(o.first, o.first_lse),
          .others = results_of(o.others, o.others_lse),
          .merged = results_of(o.output, o.lse),
          .other_parts = static_cast<int>(o.others.rank() == 4 ? o.others.shape[0] : 1),
          .heads = static_cast<uint32_t>(o.first.shape[1]),
          .rows = static_cast<uint32_t>(o.first.shape[0] * o.first.shape[1])};
}

/// In fp64.
void merge_row(const MergeAttentionSpec& spec, const Arguments& all, int token, int head) {
  std::vector<std::pair<double, const uint8_t*>> parts{
      {all.first.lse(0, token, head), all.first.output(0, token, head)}};
  for (int part = 0; part < all.other_parts; ++part) {
    parts.emplace_back(all.others.lse(part, token, head), all.others.output(part, token, head));
  }
  std::erase_if(parts, [](const auto& part) { return part.first == -INFINITY; });
  double top = -INFINITY, total = 0;
  for (const auto& [lse, output] : parts) top = std::max(top, lse);
  for (const auto& [lse, output] : parts) total += std::exp(lse - top);
  std::vector<double> merged(spec.value_dim), values(spec.value_dim);
  for (const auto& [lse, output] : parts) {
    decode(spec.dtype, output, values);
    const double weight = std::exp(lse - top) / total;
    for (size_t i = 0; i < values.size(); ++i) merged[i] += weight * values[i];
  }
  encode(spec.dtype, merged, all.merged.output(0, token, head));
  if (all.merged.lses == nullptr) return;
  all.merged.lse(0, token, head) = static_cast<float>(top + std::log(total));
}

}  // namespace
}  // namespace sluice::merge_attention

namespace sluice {

template <>
struct Op<MergeAttentionSpec> : OpOf<MergeAttentionPlan> {
  static constexpr const char* kName = "MergeAttentionPlan";

  static void check(const Spec& spec) {
    require_range("heads", spec.heads, 1, 1024);
    attention::require_head_dim("value_dim", spec.value_dim);
    attention::require_types(spec.dtype, {});
  }
  static Symbols symbols(const Spec& spec) {
    return {{"dtype", spec.dtype},
            {"heads", spec.heads},
            {"value_dim", spec.value_dim},
            {"tokens", size_up_to((1 << 30) / spec.heads)},
            {"parts", AtMost{1024}}};
  }
  static OperandTable table(const Operands& o) {
    constexpr const char* kOutput = "dtype[tokens, heads, value_dim]";
    return {reads("first", o.first, kOutput, "Attention's output over one set of keys.").aligned(),
            reads("first_lse", o.first_lse, "f32[tokens, heads]",
                  "Its natural-log LSE. Where an LSE is -infinity, that output may hold anything."),
            reads("others", o.others,
                  "dtype[tokens, heads, value_dim] | dtype[parts, tokens, heads, value_dim]",
                  "The outputs over one other set, or over each of up to 1024.")
                .aligned(),
            reads("others_lse", o.others_lse, "f32[tokens, heads] | f32[parts, tokens, heads]",
                  "With one axis fewer than others."),
            writes("output", o.output, kOutput, "").aligned().may_be("first"),
            writes("lse", o.lse, "f32[tokens, heads] | none", "").may_be("first_lse")};
  }
  static void check(const Spec& /*spec*/, const Operands& o) {
    require(o.others_lse.rank() + 1 == o.others.rank(), "others_lse: expected one axis fewer than ",
            o.others, ", got ", o.others_lse);
    require(o.others.rank() == 3 || o.others.shape[0] > 0,
            "others: expected at least one part, got ", o.others);
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* /*faults*/) {
    const merge_attention::Arguments all = merge_attention::arguments_of(o);
    for (int token = 0; token < o.first.shape[0]; ++token) {
      for (int head = 0; head < spec.heads; ++head)
        merge_attention::merge_row(spec, all, token, head);
    }
  }

  Op(const Spec& spec, KernelList& kernels)
      : kernel(kernels.add(entry_kernel(
            "merge_attention", "ops/merge_attention/kernels/merge.cuh",
            "merge_attention::Arguments", "merge_attention::kThreads",
            concat("merge_attention::merge<", element_type(spec.dtype), ">(arguments)")))) {}
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    const merge_attention::Arguments all = merge_attention::arguments_of(o);
    const int64_t width = spec.value_dim / device::merge_attention::kColumnsPerThread;
    const int64_t height = device::merge_attention::kThreads / width;
    LaunchConfig config = pdl_launch({ceil_div(all.rows, height)}, width);
    config.block.y = height;
    launches.add(kernel, config, all);
  }

  KernelId kernel;
};

template class Plan<MergeAttentionSpec, MergeAttentionOperands>;

}  // namespace sluice
