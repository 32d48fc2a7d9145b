#include "sluice/ops/attention.hpp"

#include "plans.hpp"
#include "sluice/ops/cache.hpp"

namespace sluice::python {
namespace {

void bind_attention_plan(nb::module_& module) {
  using Spec = AttentionSpec;
  using Operands = AttentionOperands;
  auto plan = def_plan<AttentionPlan>(
      module, "Attention", "output = softmax(scale * query @ key.T) @ value, dense or paged.",
      Fields(required("query_heads", &Spec::query_heads), required("kv_heads", &Spec::kv_heads),
             required("head_dim", &Spec::head_dim), required("max_tokens", &Spec::max_tokens),
             defaulted("max_batch", &Spec::max_batch), required("max_context", &Spec::max_context),
             defaulted("page_size", &Spec::page_size), defaulted("dtype", &Spec::dtype),
             defaulted("cache", &Spec::cache), defaulted("causal", &Spec::causal),
             defaulted("window", &Spec::window), defaulted("soft_cap", &Spec::soft_cap),
             defaulted("portable", &Spec::portable), defaulted("poll_faults", &Spec::poll_faults)));
  def_execute(
      plan,
      Fields(required("query", &Operands::query), required("key", &Operands::key),
             required("value", &Operands::value), required("output", &Operands::output),
             defaulted("lse", &Operands::lse), defaulted("query_starts", &Operands::query_starts),
             defaulted("key_starts", &Operands::key_starts),
             defaulted("page_table", &Operands::page_table),
             defaulted("key_lengths", &Operands::key_lengths), defaulted("sinks", &Operands::sinks),
             defaulted("scale", &Operands::scale), defaulted("key_scale", &Operands::key_scale),
             defaulted("value_scale", &Operands::value_scale),
             defaulted("max_query_length", &Operands::max_query_length)));
}

void bind_cache_write(nb::module_& module) {
  using Spec = CacheWriteSpec;
  using Operands = CacheWriteOperands;
  auto plan = def_plan<CacheWritePlan>(
      module, "CacheWrite", "Normalises and rotates queries and keys, and stores keys and values.",
      Fields(defaulted("query_heads", &Spec::query_heads), required("kv_heads", &Spec::kv_heads),
             required("head_dim", &Spec::head_dim), defaulted("dtype", &Spec::dtype),
             defaulted("cache", &Spec::cache), defaulted("rotary_dim", &Spec::rotary_dim),
             defaulted("interleaved", &Spec::interleaved),
             defaulted("poll_faults", &Spec::poll_faults)));
  def_execute(
      plan,
      Fields(defaulted("query", &Operands::query), required("key", &Operands::key),
             required("value", &Operands::value),
             defaulted("query_output", &Operands::query_output),
             required("key_cache", &Operands::key_cache),
             required("value_cache", &Operands::value_cache), required("slots", &Operands::slots),
             defaulted("positions", &Operands::positions), defaulted("cos_sin", &Operands::cos_sin),
             defaulted("query_norm", &Operands::query_norm),
             defaulted("key_norm", &Operands::key_norm), defaulted("epsilon", &Operands::epsilon),
             defaulted("key_scale", &Operands::key_scale),
             defaulted("value_scale", &Operands::value_scale)));
}

void bind_page_copy(nb::module_& module) {
  using Spec = PageCopySpec;
  using Operands = PageCopyOperands;
  auto plan = def_plan<PageCopyPlan>(
      module, "PageCopy", "Copies whole pages within a cache.",
      Fields(required("page_size", &Spec::page_size), required("kv_heads", &Spec::kv_heads),
             required("head_dim", &Spec::head_dim), defaulted("cache", &Spec::cache),
             defaulted("poll_faults", &Spec::poll_faults)));
  def_execute(plan, Fields(required("key_cache", &Operands::key_cache),
                           required("value_cache", &Operands::value_cache),
                           required("sources", &Operands::sources),
                           required("destinations", &Operands::destinations)));
}

}  // namespace

void bind_attention(nb::module_& module) {
  bind_attention_plan(module);
  bind_cache_write(module);
  bind_page_copy(module);
}

}  // namespace sluice::python
