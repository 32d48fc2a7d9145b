#pragma once

#include "ops/attention_fixture.hpp"

namespace sluice::test {

/// Executes a new plan on copies of host operands, and copies them back. Returns its faults.
template <class Plan>
std::vector<Fault> run_plan(const Stream& stream, typename Plan::Spec spec,
                            typename Plan::Operands& host) {
  typename Plan::Operands operands = host;
  const auto copy_all = [&](auto& target, const auto& copy) {
    for (const OperandInfo& row : Plan::operands()) {
      if (row.kind != OperandInfo::Kind::Tensor) continue;
      row.in<TensorView>(&target) = copy(stream, row.in<TensorView>(&operands));
    }
  };
  copy_all(operands, with_strides_on_device);
  spec.poll_faults = true;
  const Plan plan(stream, spec);
  plan.execute(stream, operands);
  copy_all(host, with_strides_on_host);
  return plan.status().take_blocking();
}

/// The elements of a contiguous host tensor of i32.
std::span<int32_t> ints_in(const TensorView& view);

/// For each token of a case, `width` of the slots that hold keys. Some are -1: all of one token's,
/// the first or the last half of others', or a few anywhere.
TensorView random_lists(const AttentionCase& given, int64_t width, Random& random);

/// Operands on the host, as AttentionCase makes them. A sparse spec's max_context is its lists'
/// width. The scales of a u8 cache are powers of two.
struct LatentCase {
  LatentCase(const LatentAttentionSpec& shape, const std::vector<Lengths>& lengths,
             uint64_t seed = 1);

  /// The worst error of the output and the LSE, over the bound.
  [[nodiscard]] double share_of_bound() const;

  LatentAttentionSpec spec;
  LatentAttentionOperands operands;
};

struct SparseCase {
  /// `page_size` is 0 for a pool of three axes.
  SparseCase(const SparseAttentionSpec& shape, int64_t page_size, int64_t tokens,
             uint64_t seed = 1);

  [[nodiscard]] double share_of_bound() const;

  SparseAttentionSpec spec;
  SparseAttentionOperands operands;
};

std::string text_of(const LatentAttentionSpec& spec);

}  // namespace sluice::test
