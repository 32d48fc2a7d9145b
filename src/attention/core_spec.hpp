#pragma once

#include "sluice/ops/attention.hpp"

namespace sluice::attention {

/// What any attention plan asks of the one core. Its operands are AttentionOperands.
struct CoreSpec : AttentionSpec {
  // NOLINTNEXTLINE(google-explicit-constructor): plain attention asks for nothing more.
  CoreSpec(const AttentionSpec& spec, bool latent = false, bool listed = false)
      : AttentionSpec(spec), latent(latent), listed(listed) {}

  /// MLA: the values are the keys' leading columns. A cache of u8 has block scales.
  bool latent;
  /// Sparse: `page_table` has a list of slots for each token, and any `key_lengths` their lengths.
  /// The page size is that of the operands.
  bool listed;
};

}  // namespace sluice::attention
