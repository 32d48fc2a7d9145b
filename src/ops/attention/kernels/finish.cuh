#pragma once

// From a team's sums to the output. Where keys were split, each part leaves its sums in a slot, and
// the last of each few to arrive adds those in a fixed order, until one is left.

#include "device/predicated.cuh"
#include "ops/attention/kernels/marked.cuh"
#include "ops/attention/kernels/softmax.cuh"

namespace sluice::device::attention {

template <Tiling kTiling>
struct Place {
  int team;
  int along_keys;
  int along_columns;

  explicit Place(uint32_t warp)
      : team(kTiling.warps_rows > 1 ? warp / kTiling.team_warps() : 0),
        along_keys(warp % kTiling.warps_keys),
        along_columns(warp / kTiling.warps_keys % kTiling.warps_columns) {}

  [[nodiscard]] int first_row() const { return team * kWarpRows; }
};

/// Of each 16 columns, a lane's sums are 2t, 2t + 1, 2t + 8 and 2t + 9; or with kAdjacent, 4t to
/// 4t + 3.
template <Tiling kTiling, class Element, bool kAdjacent>
struct Finisher {
  static constexpr int kDim = kTiling.head_dim;
  static constexpr int kGroups = kDim / 16 / kTiling.warps_columns;
  static constexpr int kTeamThreads = kTiling.team_warps() * kWarpSize;
  /// Partial sums are [kDim / 16][kWarpRows][16].
  static constexpr int kPartialFloats = kWarpRows * kDim;
  using Sums = float[8 * kGroups];

  const Arguments& arguments;
  const Work& work;
  Place<kTiling> place;

  /// For the only warp along keys.
  __forceinline__ void finish(const Sums& sums, const RowStatistics (&rows)[2]) const {
    if (work.parts == 1) return store(sums, rows);
    if (row_count() <= 0) return;
    leave(sums, rows, partial(work.part), meeting(work.part).rows[0]);
    merge_parts(0);
  }

  /// Warps that shared the keys first meet in `scratch`, a stage that they have all done with.
  template <class Release>
  __forceinline__ void finish_together(const Sums& sums, const RowStatistics (&rows)[2],
                                       float* scratch, const Release& release_scratch) const {
    static_assert(kTiling.warps_keys * kPartialFloats * 4 <= 2 * kTiling.tile_bytes());
    RowStatistics* statistics = Pipeline<kTiling>::statistics();
    // Whoever has the last ticket knows that the others are about to send their sums.
    uint32_t ticket = 0;
    if (work.parts > 1 && threadIdx.x == 0) {
      const int first = work.part & -kFanIn;
      ticket = take_ticket(meeting(first).arrivals, min(work.parts - first, kFanIn));
    }
    meet(false);
    leave(sums, rows, scratch + place.along_keys * kPartialFloats,
          statistics + place.along_keys * kWarpRows);
    meet(false);
    combine<kTiling.warps_keys, false>({scratch, kPartialFloats, statistics, kWarpRows},
                                       kTiling.warps_keys, work.parts == 1 ? kOutput : work.part,
                                       0);
    release_scratch();
    merge_parts(ticket);
  }

 private:
  static constexpr int kOutput = -1;
  static constexpr int kFanIn = kTiling.fan_in();
  static constexpr bool kPolls = kTiling.polls();

  struct Partials {
    float* sums;
    int sums_stride;
    RowStatistics* rows;
    int rows_stride;
  };

  [[nodiscard]] int row_count() const {
    return min(work.tokens * arguments.pack - place.first_row(), kWarpRows);
  }
  [[nodiscard]] int slot(int part) const {
    return (work.first_slot + part) * kTiling.warps_rows + place.team;
  }
  [[nodiscard]] float* partial(int part) const {
    return arguments.partial_sums + int64_t{slot(part)} * kPartialFloats;
  }
  [[nodiscard]] Meeting& meeting(int part) const { return arguments.meetings[slot(part)]; }
  [[nodiscard]] uint16_t* output(Row row) const {
    return arguments.output + (work.first_token + row.token) * arguments.output_stride +
           (work.first_head + row.head) * arguments.output_head_stride;
  }

  /// A barrier for the team. True if any thread gave true.
  bool meet(bool flag) const {
    if constexpr (kTeamThreads > kWarpSize)
      return sync_and_vote<kTeamThreads>(1 + place.team, flag);
    __syncwarp();
    return __any_sync(kAllLanes, flag);
  }

  /// Returns what a row's sums are multiplied by.
  float conclude(Row row, RowStatistics total, bool writes_lse) const {
    constexpr float kLn2 = 0.693147181f;
    float share = 1;
    if (arguments.sinks != nullptr) {
      const int head = work.first_head + min(row.head, work.heads - 1);
      const float sink =
          (arguments.sinks_are_f32
               ? static_cast<const float*>(arguments.sinks)[head]
               : Element::to_float(static_cast<const uint16_t*>(arguments.sinks)[head])) *
          (1 / kLn2);
      const float reference = fmaxf(total.reference, sink);
      share = power_of_two(total.reference - reference);
      total = {reference, fmaf(total.sum, share, power_of_two(sink - reference))};
    }
    if (writes_lse && arguments.lse != nullptr) {
      arguments
          .lse[(work.first_token + row.token) * arguments.lse_stride + work.first_head + row.head] =
          (total.reference + __log2f(total.sum)) * kLn2;
    }
    return total.sum == 0 ? 0 : __fdividef(share * arguments.value_scale, total.sum);
  }

  __forceinline__ void store(const Sums& sums, const RowStatistics (&rows)[2]) const {
    const int lane = lane_index();
    const bool odd = lane % 2 == 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row(arguments, place.first_row() + lane / 4 + 8 * half);
      const bool exists = row.is_in(work);
      const float factor = conclude(row, {rows[half].reference, sum_over_lanes<4>(rows[half].sum)},
                                    exists && lane % 4 == 0 && place.along_columns == 0);
      uint16_t* columns = output(row) + place.along_columns * kGroups * 16 +
                          (kAdjacent ? lane % 4 * 4 : lane % 2 * 8 + lane / 2 % 2 * 4);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const float* own = sums + 8 * group + 2 * half;
        uint32_t first = Element::pair(own[0] * factor, own[1] * factor);
        uint32_t second = Element::pair(own[4] * factor, own[5] * factor);
        if constexpr (!kAdjacent) {
          // Neighbours swap a word, so that four lanes write a whole sector.
          const uint32_t theirs = __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
          first = odd ? theirs : first;
          second = odd ? second : theirs;
        }
        store_if(exists, columns + 16 * group, first, second);
      }
    }
  }

  __forceinline__ void leave(const Sums& sums, const RowStatistics (&rows)[2], float* partial,
                             RowStatistics* statistics) const {
    const int lane = lane_index();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane / 4 + 8 * half;
      const float sum = sum_over_lanes<4>(rows[half].sum);
      if (row >= row_count()) continue;
      if (lane % 4 == 0 && place.along_columns == 0) statistics[row] = {rows[half].reference, sum};
      float* columns = partial + (place.along_columns * kGroups * kWarpRows + row) * 16 +
                       lane % 4 * (kAdjacent ? 4 : 2);
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        *reinterpret_cast<float2*>(columns + i / 2 * kWarpRows * 16 +
                                   i % 2 * (kAdjacent ? 2 : 8)) = {sums[4 * i + 2 * half],
                                                                   sums[4 * i + 2 * half + 1]};
      }
    }
  }

  __forceinline__ void merge_parts(uint32_t ticket) const {
    if constexpr (kPolls) {
      // Written out, so that all of a round's addresses are at fixed distances.
      static_assert(kFanIn * kFanIn >= kMostParts);
      if (merge_round(0, 1, ticket)) merge_round(1, kFanIn, ticket);
    } else {
#pragma unroll 1
      for (int level = 0, step = 1; merge_round(level, step, ticket); ++level) step *= kFanIn;
    }
  }

  /// Of parts that are `step` apart. False unless this team added them. With polling, the first
  /// round has no fence, and thread 0 brings its ticket.
  __forceinline__ bool merge_round(int level, int step, uint32_t ticket) const {
    constexpr int kMeetingRows = sizeof(Meeting) / sizeof(RowStatistics);
    const int parts = work.parts;
    if (step >= parts) return false;
    const int thread = threadIdx.x % kTeamThreads;
    const int first = work.part & -(step * kFanIn);
    const int count = min((parts - first - 1 >> __ffs(step) - 1) + 1, kFanIn);
    const bool has_ticket = kPolls && level == 0;
    if (!has_ticket) meet(false);
    if (!meet(thread == 0 && (has_ticket ? ticket == count - 1
                                         : arrives_last(&meeting(first).arrivals[level], count)))) {
      return false;
    }
    const int slots = step * kTiling.warps_rows;
    const Partials partials{partial(first), slots * kPartialFloats, meeting(first).rows[level],
                            slots * kMeetingRows};
    combine<kFanIn, kPolls>(partials, count, step * kFanIn >= parts ? kOutput : first, level + 1);
    if constexpr (kPolls) {
      meet(false);
#pragma unroll 1
      for (int i = thread; i < count * kWarpRows; i += kTeamThreads) {
        partials.rows[i / kWarpRows * partials.rows_stride + i % kWarpRows] = {};
      }
    }
    return true;
  }

  /// Adds `count` partials into the output, or into a part's slot. Each thread takes a few columns
  /// of one row, and has all its reads in flight at once.
  template <int kMost, bool kIsPolled>
  __forceinline__ void combine(Partials partials, int count, int into, int level) const {
    constexpr int kQuads = kTiling.decodes ? 1 : kDim >= 128 ? 4 : 2;
    constexpr uint32_t kUnits = kDim / 4 / kQuads;
    const uint32_t units = row_count() * kUnits;
#pragma unroll 1
    for (uint32_t unit = threadIdx.x % kTeamThreads; unit < units; unit += kTeamThreads) {
      const int index = unit / kUnits;
      const int column = unit % kUnits * 4 * kQuads;
      const int offset = (column / 16 * kWarpRows + index) * 16 + column % 16;
      const auto quads = [&](int source) {
        return reinterpret_cast<float4*>(partials.sums + offset +
                                         int64_t{source} * partials.sums_stride);
      };
      float2 rows[kMost];  // As RowStatistics.
      float4 values[kMost][kQuads];
      for (uint32_t least = 0; least == 0;) {
        least = 1;
#pragma unroll
        for (int i = 0; i < kMost; ++i) {
          const int source = kIsPolled ? i : min(i, count - 1);
          const auto* row = reinterpret_cast<float2*>(partials.rows + index +
                                                      int64_t{source} * partials.rows_stride);
          rows[i] = kIsPolled ? poll(i < count, row) : *row;
#pragma unroll
          for (int quad = 0; quad < kQuads; ++quad) {
            values[i][quad] =
                kIsPolled ? poll(i < count, quads(source) + quad) : quads(source)[quad];
          }
        }
#pragma unroll
        for (int i = 0; kIsPolled && i < kMost; ++i) {
          least = min(least, min(least_bits(rows[i]), least_bits(values[i][0])));
        }
      }
      RowStatistics total{kNoReference, 0};
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        if (i < count) total.reference = fmaxf(total.reference, rows[i].x);
      }
      float4 sums[kQuads] = {};
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        if (i >= count) continue;
        if (kIsPolled) *quads(i) = {};
        const float weight = power_of_two(rows[i].x - total.reference);
        total.sum = fmaf(weight, rows[i].y, total.sum);
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad) {
          const auto [x, y, z, w] = values[i][quad];
          float4& sum = sums[quad];
          sum = {fmaf(weight, x, sum.x), fmaf(weight, y, sum.y), fmaf(weight, z, sum.z),
                 fmaf(weight, w, sum.w)};
        }
      }

      if (into != kOutput) {
        if (column == 0)
          send(reinterpret_cast<float2*>(&meeting(into).rows[level][index]),
               {total.reference, total.sum});
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad) {
          send(reinterpret_cast<float4*>(partial(into) + offset) + quad, sums[quad]);
        }
        continue;
      }
      const Row row(arguments, place.first_row() + index);
      const bool exists = row.is_in(work);
      const float factor = conclude(row, total, exists && column == 0);
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const auto [x, y, z, w] = sums[quad];
        store_if(exists, output(row) + column + 4 * quad, Element::pair(x * factor, y * factor),
                 Element::pair(z * factor, w * factor));
      }
    }
  }
};

}  // namespace sluice::device::attention
