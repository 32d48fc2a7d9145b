#pragma once

#include <array>

#include "report.hpp"
#include "sluice/sluice.hpp"

// All throw if a sampled output of a timed case is wrong.

namespace sluice::bench {

/// `mla`: paged decode; then MLA's rows of `invariant`.
void run_mla_suite(const Stream& stream, Report& report);
/// `absorb`: the per-head GEMMs around that.
void run_absorb_suite(const Stream& stream, Report& report);
/// `sparse`: MLA over lists, then the indexer's scores and top-k.
void run_sparse_attention_cases(const Stream& stream, Report& report);
void run_indexer_cases(const Stream& stream, Report& report);

/// Each query of the sparse cases keeps so many of so many keys.
constexpr int64_t kKeptKeys = 2048;
constexpr int64_t kSparseContext = 32768;

/// A prefill of 4096 tokens at the end of one sequence, and decode at batches of 1 and 64.
struct SparseBatch {
  const char* name;
  int64_t tokens;
  int64_t sequences;
};
constexpr auto kSparseBatches =
    std::to_array<SparseBatch>({{"prefill", 4096, 1}, {"decode", 1, 1}, {"decode", 64, 64}});

}  // namespace sluice::bench
