#pragma once

#include "ops/latent_fixture.hpp"

namespace sluice::test {

/// Random operands on the host. Sequence i has slot i, and there are `spare` more.
struct RecurrentCase {
  RecurrentCase(const RecurrentSpec& shape, const std::vector<int64_t>& lengths, int64_t spare = 0,
                uint64_t seed = 1);

  /// With its own outputs and states.
  [[nodiscard]] RecurrentCase copy() const;
  /// The same, for a call with only these tokens of its one sequence.
  [[nodiscard]] RecurrentCase part(int64_t begin, int64_t end) const;
  [[nodiscard]] RecurrentCase without_norm() const;
  /// A copy after the host's reference has run on it.
  [[nodiscard]] RecurrentCase expected() const;

  RecurrentSpec spec;
  RecurrentOperands operands;
  std::vector<int64_t> starts;
};

/// The documented bound, for the output of each sequence and head, and for each head of each slot.
/// The convolution's state must be exact.
void expect_within_bound(const RecurrentCase& actual, const RecurrentCase& expected,
                         double bound = 0x1p-6);

/// Applies a case's gated norm to its output, in fp64.
void apply_norm(const RecurrentCase& given);

std::string text_of(const RecurrentSpec& spec);

}  // namespace sluice::test
