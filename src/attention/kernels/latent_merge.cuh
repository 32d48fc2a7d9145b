#pragma once

// The split-KV merge of MLA with wgmma. A split leaves up to 128 KB, which is too much to wait for
// inside the kernel. So a second kernel follows, in which the blocks that stand for each split add
// an equal share of the rows, over all splits.

#include "attention/kernels/rows.cuh"

namespace sluice::device::attention {

/// What one row group of one split leaves.
template <Tiling kTiling>
struct LatentPartials {
  static constexpr int kSplitFloats = kTiling.warps_rows * kTiling.slot_floats();

  float* sums;

  LatentPartials(const Arguments& arguments, const Work& work, int split, int row_group)
      : sums(arguments.partial_sums + int64_t{work.first_slot + split} * kSplitFloats +
             row_group * kTiling.slot_floats()) {}

  [[nodiscard]] RowStatistics* statistics() const {
    return reinterpret_cast<RowStatistics*>(sums + kWarpRows * kTiling.value_dim);
  }

  /// A block's two: the work that it starts, and the one that it carries on.
  static Work* split_works(const Arguments& arguments) {
    return static_cast<Work*>(arguments.split_works) + 2 * (blockIdx.x * gridDim.y + blockIdx.y);
  }
  /// One thread of the block calls both.
  static void forget_splits(const Arguments& arguments) {
    split_works(arguments)[0].splits = split_works(arguments)[1].splits = 0;
  }
  static void note_if_split(const Arguments& arguments, const Work& work) {
    if (work.splits > 1) split_works(arguments)[work.split > 0] = work;
  }
};

/// A unit is four columns of a row. A few neighbouring lanes take one, each from a few splits, in
/// an order that depends only on the number of splits.
template <Tiling kTiling, class Element>
__forceinline__ void merge_share(const Arguments& arguments, const Work& work) {
  using Partials = LatentPartials<kTiling>;
  using GroupRows = Rows<kTiling, Element, false>;
  constexpr int kSplitsPerLane = kMostDecodeSplits / kWarpSize;
  constexpr int kRowUnits = kTiling.value_dim / 4;
  const int splits = work.splits;
  const int units = work.tokens * arguments.pack * kRowUnits;
  const int each = divide_up(units, splits * gridDim.z);
  const int begin = (work.split * gridDim.z + blockIdx.z) * each;
  const int end = min(begin + each, units);
  const int shift = 32 - __clz((splits - 1) / kSplitsPerLane);
  const int first_split = (threadIdx.x & (1 << shift) - 1) * kSplitsPerLane;
#pragma unroll 1
  for (int first = begin + (threadIdx.x / kWarpSize * kWarpSize >> shift); first < end;
       first += kMergeThreads >> shift) {
    const int wanted = first + (lane_index() >> shift);
    const uint32_t unit = min(wanted, end - 1);
    const int row_group = unit / kRowUnits / kWarpRows;
    const int row = unit / kRowUnits % kWarpRows;
    const int column = unit % kRowUnits * 4;
    const Partials partials(arguments, work, first_split, row_group);
    const auto* sums =
        reinterpret_cast<const float4*>(partials.sums + GroupRows::partial_offset(row, column));
    float4 values[kSplitsPerLane];
    RowStatistics rows[kSplitsPerLane];
    RowStatistics total{kNoReference, 0};
#pragma unroll
    for (int i = 0; i < kSplitsPerLane; ++i) {
      const bool exists = first_split + i < splits;
      values[i] = exists ? sums[i * (Partials::kSplitFloats / 4)] : float4{};
      rows[i] = exists ? partials.statistics()[i * (Partials::kSplitFloats / 2) + row] : total;
    }
    for (const RowStatistics& each_row : rows)
      total.reference = fmaxf(total.reference, each_row.reference);
#pragma unroll 1
    for (int bit = 1; bit < 1 << shift; bit *= 2)
      total.reference = fmaxf(total.reference, __shfl_xor_sync(kAllLanes, total.reference, bit));
    float4 accum[1] = {};
#pragma unroll
    for (int i = 0; i < kSplitsPerLane; ++i) {
      const float weight = fast_exp2(rows[i].reference - total.reference);
      total.sum = fmaf(weight, rows[i].sum, total.sum);
      add_weighted(accum[0], weight, values[i]);
    }
#pragma unroll 1
    for (int bit = 1; bit < 1 << shift; bit *= 2) {
      const auto join = [&](float& value) { value += __shfl_xor_sync(kAllLanes, value, bit); };
      join(accum[0].x), join(accum[0].y), join(accum[0].z), join(accum[0].w), join(total.sum);
    }
    GroupRows(arguments, work, Place<kTiling>(2 * row_group))
        .store_columns(row, column, accum, total, wanted < end && first_split == 0);
  }
}

/// Its grid is that of the kernel before, with a third axis.
template <Tiling kTiling, class Element>
void merge_latent(const Arguments& arguments) {
  pdl_launch_and_wait();
  const Work* works = LatentPartials<kTiling>::split_works(arguments);
  const bool is_split[] = {works[0].splits > 0, works[1].splits > 0};
#pragma unroll 1
  for (int which = !is_split[0]; which < 1 + is_split[1]; ++which)
    merge_share<kTiling, Element>(arguments, works[which]);
}

}  // namespace sluice::device::attention
