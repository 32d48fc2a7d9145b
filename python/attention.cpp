#include "sluice/ops/attention.hpp"

#include "plans.hpp"
#include "sluice/ops/cache.hpp"
#include "sluice/ops/merge_attention.hpp"

namespace sluice::python {

void bind_attention(nb::module_& module) {
  using Spec = AttentionSpec;
  def_enum<OutputGate>(module, "OutputGate", {"Off", "Sigmoid", "Softplus"});
  Fields(defaulted("rotary_dim", &Append::rotary_dim),
         defaulted("interleaved", &Append::interleaved),
         defaulted("norms_span_heads", &Append::norms_span_heads),
         defaulted("normalizes_values", &Append::normalizes_values))
      .def_class(module, "Append", "How attention prepares its queries and stores its new tokens.");
  def_plan<AttentionPlan>(
      module, "Attention", "output = softmax(scale * query @ key.T) @ value, dense or paged.",
      Fields(required("query_heads", &Spec::query_heads), required("kv_heads", &Spec::kv_heads),
             required("head_dim", &Spec::head_dim), required("max_tokens", &Spec::max_tokens),
             defaulted("max_batch", &Spec::max_batch), required("max_context", &Spec::max_context),
             defaulted("page_size", &Spec::page_size), defaulted("dtype", &Spec::dtype),
             defaulted("cache", &Spec::cache), defaulted("causal", &Spec::causal),
             defaulted("window", &Spec::window), defaulted("soft_cap", &Spec::soft_cap),
             defaulted("portable", &Spec::portable), defaulted("poll_faults", &Spec::poll_faults),
             defaulted("value_dim", &Spec::value_dim), defaulted("chunk", &Spec::chunk),
             defaulted("gate", &Spec::gate), defaulted("gate_per_head", &Spec::gate_per_head),
             defaulted("tree", &Spec::tree), defaulted("batch_invariant", &Spec::batch_invariant),
             defaulted("query", &Spec::query), defaulted("append", &Spec::append)));

  def_plan<MergeAttentionPlan>(
      module, "MergeAttention",
      "Merges attention's results over separate sets of keys, by their LSEs.",
      Fields(required("heads", &MergeAttentionSpec::heads),
             required("value_dim", &MergeAttentionSpec::value_dim),
             defaulted("dtype", &MergeAttentionSpec::dtype)));

  def_plan<CacheWritePlan>(
      module, "CacheWrite", "Normalises and rotates queries and keys, and stores keys and values.",
      Fields(defaulted("query_heads", &CacheWriteSpec::query_heads),
             required("kv_heads", &CacheWriteSpec::kv_heads),
             required("head_dim", &CacheWriteSpec::head_dim),
             defaulted("dtype", &CacheWriteSpec::dtype), defaulted("cache", &CacheWriteSpec::cache),
             defaulted("rotary_dim", &CacheWriteSpec::rotary_dim),
             defaulted("interleaved", &CacheWriteSpec::interleaved),
             defaulted("poll_faults", &CacheWriteSpec::poll_faults),
             defaulted("value_dim", &CacheWriteSpec::value_dim),
             defaulted("norms_span_heads", &CacheWriteSpec::norms_span_heads),
             defaulted("normalizes_values", &CacheWriteSpec::normalizes_values)));

  def_plan<PageCopyPlan>(module, "PageCopy", "Copies whole pages within a cache.",
                         Fields(required("page_size", &PageCopySpec::page_size),
                                required("kv_heads", &PageCopySpec::kv_heads),
                                required("head_dim", &PageCopySpec::head_dim),
                                defaulted("cache", &PageCopySpec::cache),
                                defaulted("poll_faults", &PageCopySpec::poll_faults),
                                defaulted("value_dim", &PageCopySpec::value_dim)));
}

}  // namespace sluice::python
