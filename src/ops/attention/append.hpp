#pragma once

#include "ops/attention/append_decode.hpp"
#include "ops/attention/core.hpp"
#include "ops/cache/writer.hpp"

namespace sluice::attention {

/// A cache write and then attention, for a spec with `append`.
class Appender {
 public:
  static void check(const AttentionSpec& spec);
  /// Writes the cache, and returns the operands with the queries that attention then takes.
  static AttentionOperands reference(const AttentionSpec& spec, AttentionOperands operands,
                                     device::FaultRecord* faults);

  Appender(const AttentionSpec& spec, KernelList& kernels);

  /// For the queries after their norm and RoPE.
  TensorView workspace(Carver& carver, int64_t tokens) const;
  [[nodiscard]] std::string describe(int64_t longest, const std::string& attention) const;
  void launch(const Core& core, const AttentionOperands& operands, Launches& launches) const;

 private:
  CacheWriteSpec spec_;
  std::optional<AppendDecode> decode_;
  CacheWriter writer_;
};

}  // namespace sluice::attention
