#pragma once

#include "report.hpp"
#include "sluice/sluice.hpp"

namespace sluice::bench {

struct AttentionFormat {
  bool fp8_cache = false;
  bool fp8_queries = false;  ///< And the cache too.
  bool soft_cap = false;

  bool operator==(const AttentionFormat&) const = default;
};

struct AttentionCases {
  /// Query heads, KV heads, their size, and that of values if it differs. By default those of Llama
  /// 3 8B and gpt-oss and, in prefill, Gemma's.
  std::vector<int64_t> heads{};
  /// Sequences, and keys in each. By default a range from 1 x 512 to 256 x 1k and 1 x 128k.
  std::vector<int64_t> batch{};
  /// By default all. The other fields are for "decode" and "prefill", and leave out the rest.
  std::string suite{};
  AttentionFormat format{};
  bool portable = false;

  [[nodiscard]] bool is_default() const {
    return heads.empty() && batch.empty() && format == AttentionFormat{} && !portable;
  }
};

/// The suites `decode`, `prefill`, `verify`, `invariant` and `pages`. Throws if a sampled output of
/// a timed case is wrong.
void run_attention_suites(const Stream& stream, const AttentionCases& cases, Report& report);

/// Of a causal prefill of 4096 tokens, with 32 query heads and 8 KV heads.
double prefill_tflops(const Stream& stream, int64_t head_dim);

/// `prefix`: decode of a batch that shares most of its keys, with a merge and without.
void run_prefix_suite(const Stream& stream, Report& report);

}  // namespace sluice::bench
