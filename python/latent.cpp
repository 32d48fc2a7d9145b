// The plans of MLA and of sparse attention.

#include "plans.hpp"
#include "sluice/ops/head_linear.hpp"
#include "sluice/ops/indexer.hpp"
#include "sluice/ops/latent_attention.hpp"
#include "sluice/ops/sparse_attention.hpp"
#include "sluice/ops/top_k.hpp"

namespace sluice::python {

void bind_latent(nb::module_& module) {
  def_plan<LatentAttentionPlan>(
      module, "LatentAttention", "MLA in its absorbed form, over pages or over lists of slots.",
      Fields(required("heads", &LatentAttentionSpec::heads),
             defaulted("latent_dim", &LatentAttentionSpec::latent_dim),
             defaulted("rotary_dim", &LatentAttentionSpec::rotary_dim),
             required("max_tokens", &LatentAttentionSpec::max_tokens),
             defaulted("max_batch", &LatentAttentionSpec::max_batch),
             required("max_context", &LatentAttentionSpec::max_context),
             required("page_size", &LatentAttentionSpec::page_size),
             defaulted("dtype", &LatentAttentionSpec::dtype),
             defaulted("cache", &LatentAttentionSpec::cache),
             defaulted("causal", &LatentAttentionSpec::causal),
             defaulted("sparse", &LatentAttentionSpec::sparse),
             defaulted("portable", &LatentAttentionSpec::portable),
             defaulted("poll_faults", &LatentAttentionSpec::poll_faults),
             defaulted("tree", &LatentAttentionSpec::tree),
             defaulted("batch_invariant", &LatentAttentionSpec::batch_invariant)));

  def_plan<LatentWritePlan>(
      module, "LatentWrite",
      "Normalises latents, applies RoPE, and stores tokens in a latent cache.",
      Fields(defaulted("heads", &LatentWriteSpec::heads),
             defaulted("latent_dim", &LatentWriteSpec::latent_dim),
             defaulted("rotary_dim", &LatentWriteSpec::rotary_dim),
             defaulted("dtype", &LatentWriteSpec::dtype),
             defaulted("cache", &LatentWriteSpec::cache),
             defaulted("rotates", &LatentWriteSpec::rotates),
             defaulted("interleaved", &LatentWriteSpec::interleaved),
             defaulted("poll_faults", &LatentWriteSpec::poll_faults),
             defaulted("plain_dim", &LatentWriteSpec::plain_dim),
             defaulted("format", &LatentWriteSpec::format),
             defaulted("head_rows", &LatentWriteSpec::head_rows)));

  def_plan<LatentGatherPlan>(module, "LatentGather",
                             "Copies tokens of a latent cache into packed rows.",
                             Fields(defaulted("latent_dim", &LatentGatherSpec::latent_dim),
                                    defaulted("rotary_dim", &LatentGatherSpec::rotary_dim),
                                    required("page_size", &LatentGatherSpec::page_size),
                                    defaulted("dtype", &LatentGatherSpec::dtype),
                                    defaulted("cache", &LatentGatherSpec::cache),
                                    defaulted("poll_faults", &LatentGatherSpec::poll_faults)));

  def_plan<HeadLinearPlan>(module, "HeadLinear",
                           "A small GEMM for each head, with a part of one stored weight.",
                           Fields(defaulted("format", &HeadLinearSpec::format),
                                  required("heads", &HeadLinearSpec::heads),
                                  required("input_dim", &HeadLinearSpec::input_dim),
                                  required("output_dim", &HeadLinearSpec::output_dim),
                                  defaulted("transposed", &HeadLinearSpec::transposed),
                                  defaulted("head_rows", &HeadLinearSpec::head_rows),
                                  defaulted("first_row", &HeadLinearSpec::first_row),
                                  defaulted("dtype", &HeadLinearSpec::dtype)));
}

void bind_sparse(nb::module_& module) {
  def_plan<SparseAttentionPlan>(
      module, "SparseAttention", "Grouped-query attention over a list of slots for each token.",
      Fields(required("query_heads", &SparseAttentionSpec::query_heads),
             required("kv_heads", &SparseAttentionSpec::kv_heads),
             required("head_dim", &SparseAttentionSpec::head_dim),
             required("max_tokens", &SparseAttentionSpec::max_tokens),
             required("max_context", &SparseAttentionSpec::max_context),
             defaulted("dtype", &SparseAttentionSpec::dtype),
             defaulted("cache", &SparseAttentionSpec::cache),
             defaulted("soft_cap", &SparseAttentionSpec::soft_cap),
             defaulted("portable", &SparseAttentionSpec::portable),
             defaulted("poll_faults", &SparseAttentionSpec::poll_faults),
             defaulted("value_dim", &SparseAttentionSpec::value_dim),
             defaulted("batch_invariant", &SparseAttentionSpec::batch_invariant)));

  def_plan<IndexerWritePlan>(module, "IndexerWrite",
                             "Normalises, rotates and quantises the indexer's keys and queries.",
                             Fields(required("heads", &IndexerWriteSpec::heads),
                                    defaulted("head_dim", &IndexerWriteSpec::head_dim),
                                    defaulted("rotary_dim", &IndexerWriteSpec::rotary_dim),
                                    defaulted("dtype", &IndexerWriteSpec::dtype),
                                    defaulted("interleaved", &IndexerWriteSpec::interleaved),
                                    defaulted("poll_faults", &IndexerWriteSpec::poll_faults)));

  def_plan<IndexerScoresPlan>(module, "IndexerScores",
                              "The indexer's score of each earlier key for each token.",
                              Fields(required("heads", &IndexerScoresSpec::heads),
                                     defaulted("head_dim", &IndexerScoresSpec::head_dim),
                                     required("page_size", &IndexerScoresSpec::page_size),
                                     defaulted("portable", &IndexerScoresSpec::portable),
                                     defaulted("poll_faults", &IndexerScoresSpec::poll_faults)));

  def_plan<TopKPlan>(module, "TopK", "The positions or slots of the k largest scores of each row.",
                     Fields(required("k", &TopKSpec::k), required("max_rows", &TopKSpec::max_rows),
                            required("max_length", &TopKSpec::max_length),
                            defaulted("page_size", &TopKSpec::page_size),
                            defaulted("poll_faults", &TopKSpec::poll_faults)));
}

}  // namespace sluice::python
