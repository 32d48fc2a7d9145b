#include <cmath>
#include <numeric>

#include "attention.hpp"
#include "data.hpp"
#include "timing.hpp"

namespace sluice::bench {

void run_prefix_suite(const Stream& stream, Report& report) {
  constexpr int64_t kBatch = 64, kShared = 8192, kOwn = 256, kPage = 16;
  constexpr int64_t kHeads = 32, kKvHeads = 8, kDim = 128;
  constexpr int64_t kSharedPages = kShared / kPage, kWidth = (kShared + kOwn) / kPage;
  constexpr int64_t kPages = kSharedPages + kBatch * kOwn / kPage;
  constexpr int64_t kBytes = 4 * kPages * kPage * kKvHeads * kDim;
  report.expect(1);
  std::vector<int> pages;
  for (int64_t own = kSharedPages; own < kPages;) {
    for (int64_t i = 0; i < kWidth; ++i)
      pages.push_back(static_cast<int>(i < kSharedPages ? i : own++));
  }
  const TensorView table = to_device(stream, host_view(pages)).reshape({kBatch, kWidth});
  const auto lengths = [&](int64_t count, int64_t keys) {
    TensorView all = stream.allocate<int>(count);
    stream.fill(all, keys);
    return all;
  };
  const int copies = rotation_count(kBytes);
  const TensorView pools =
      random_activations(stream, DType::BF16, 2 * copies * kPages, kPage * kKvHeads * kDim);
  const Dims shape{kBatch, kHeads, kDim};
  const TensorView query =
      random_activations(stream, DType::BF16, kBatch, kHeads * kDim).reshape(shape);
  const auto part = [&](const TensorView& page_table, int64_t keys) {
    return AttentionOperands{.query = query,
                             .output = stream.allocate(DType::BF16, shape),
                             .lse = stream.allocate(DType::F32, {kBatch, kHeads}),
                             .page_table = page_table,
                             .key_lengths = lengths(page_table.shape[0], keys)};
  };
  const AttentionOperands whole = part(table, kShared + kOwn);
  const AttentionOperands shared = part(table.slice(0, 0, 1), kShared);
  const AttentionOperands own = part(table.slice(1, kSharedPages, kWidth), kOwn);
  // With one query for each sequence, a causal mask would hide nothing either.
  const AttentionPlan plan(
      stream,
      {kHeads, kKvHeads, kDim, kBatch, kBatch, kShared + kOwn, kPage, DType::BF16, {}, false});
  const MergeAttentionPlan merge(stream, {kHeads, kDim});
  const auto attend = [&](AttentionOperands operands, int64_t copy) {
    const auto pool = [&](int64_t index) {
      return pools.slice(0, index * kPages, (index + 1) * kPages)
          .reshape({kPages, kPage, kKvHeads, kDim});
    };
    operands.key = pool(2 * copy);
    operands.value = pool(2 * copy + 1);
    plan.execute(stream, operands);
  };
  const double unmerged_us = time_us(stream, copies, [&](int copy) { attend(whole, copy); });
  const double us = time_us(stream, copies, [&](int copy) {
    attend(shared, copy);
    attend(own, copy);
    merge.execute(stream, {own.output, own.lse, shared.output, shared.lse, own.output});
  });

  std::vector<double> merged(query.size()), direct(query.size());
  decode(DType::BF16, to_host(stream, own.output).data, merged);
  decode(DType::BF16, to_host(stream, whole.output).data, direct);
  for (size_t i = 0; i < merged.size(); ++i) {
    if (!(std::abs(merged[i] - direct[i]) < 0x1p-6 * (std::abs(direct[i]) + 0.1)))
      throw std::runtime_error("the merged outputs are not those over all keys");
  }
  report.add({{"suite", "prefix"},
              {"format", "bf16"},
              {"case", "64x(8k+256)"},
              {"m", kBatch},
              {"batch", kBatch},
              {"us", us},
              {"floor_us", Floor(stream).read_us(kBytes)},
              {"peers", {{"unmerged", unmerged_us}}}});
}

}  // namespace sluice::bench
