#include "sluice/ops/attention.hpp"

#include "plans.hpp"
#include "sluice/ops/cache.hpp"

namespace sluice::python {
namespace {

void bind_attention_plan(nb::module_& module) {
  using Spec = AttentionSpec;
  def_plan<AttentionPlan>(
      module, "Attention", "output = softmax(scale * query @ key.T) @ value, dense or paged.",
      Fields(required("query_heads", &Spec::query_heads), required("kv_heads", &Spec::kv_heads),
             required("head_dim", &Spec::head_dim), required("max_tokens", &Spec::max_tokens),
             defaulted("max_batch", &Spec::max_batch), required("max_context", &Spec::max_context),
             defaulted("page_size", &Spec::page_size), defaulted("dtype", &Spec::dtype),
             defaulted("cache", &Spec::cache), defaulted("causal", &Spec::causal),
             defaulted("window", &Spec::window), defaulted("soft_cap", &Spec::soft_cap),
             defaulted("portable", &Spec::portable), defaulted("poll_faults", &Spec::poll_faults)));
}

void bind_cache_write(nb::module_& module) {
  using Spec = CacheWriteSpec;
  def_plan<CacheWritePlan>(
      module, "CacheWrite", "Normalises and rotates queries and keys, and stores keys and values.",
      Fields(defaulted("query_heads", &Spec::query_heads), required("kv_heads", &Spec::kv_heads),
             required("head_dim", &Spec::head_dim), defaulted("dtype", &Spec::dtype),
             defaulted("cache", &Spec::cache), defaulted("rotary_dim", &Spec::rotary_dim),
             defaulted("interleaved", &Spec::interleaved),
             defaulted("poll_faults", &Spec::poll_faults)));
}

void bind_page_copy(nb::module_& module) {
  using Spec = PageCopySpec;
  def_plan<PageCopyPlan>(
      module, "PageCopy", "Copies whole pages within a cache.",
      Fields(required("page_size", &Spec::page_size), required("kv_heads", &Spec::kv_heads),
             required("head_dim", &Spec::head_dim), defaulted("cache", &Spec::cache),
             defaulted("poll_faults", &Spec::poll_faults)));
}

}  // namespace

void bind_attention(nb::module_& module) {
  bind_attention_plan(module);
  bind_cache_write(module);
  bind_page_copy(module);
}

}  // namespace sluice::python
