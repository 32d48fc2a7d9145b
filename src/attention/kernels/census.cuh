#pragma once

// One warp would take longer to read a large batch's lengths than the GPU to decode a sequence. So
// decode's consumers, which have nothing else to do yet, add up the cost of each part of it for the
// lead warp. They also write the rows of sequences with no keys, such as a graph's unused slots.

#include "attention/kernels/rows.cuh"
#include "attention/kernels/work.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Mask>
struct Census {
  static constexpr int kFinishCost = 1;  // In tiles.

  static bool is_taken(const Batch& batch) { return batch.size > kWarpSize; }
  /// The batch has a part for each lane, of so many sequences.
  static int part_size(const Batch& batch) {
    return divide_up(batch.size, kWarpSize * kWarpSize) * kWarpSize;
  }

  static int cost(const Arguments& arguments, const Sequence& sequence) {
    const bool has_work =
        is_ours(arguments, sequence) && (sequence.keys > 0 || !is_taken(arguments.batch));
    return has_work ? whole_work<kTiling, Mask>(arguments, sequence, 0, 0).tiles + kFinishCost : 0;
  }

  /// By the lead warp, which gets each lane's part.
  static int read(bool rehearses) {
    sync();
    return SharedMemory<kTiling>::census(rehearses)[lane_index()];
  }

  /// By the consumers, before their wait for the previous kernel. They rehearse if the lead does.
  template <class Element>
  static __forceinline__ void take(const Arguments& arguments, int warp) {
#pragma unroll 1
    for (bool rehearses = kTiling.tma;; rehearses = false) {
      if (!rehearses) pdl_wait();
      count(arguments, warp, rehearses);
      sync();
      write_blank_rows<Element>(arguments, warp, rehearses);
      if (!rehearses) return;
    }
  }

 private:
  static constexpr int kWarps = kTiling.consumer_warps();
  static constexpr int kOwnParts = kWarpSize / kWarps;

  static void sync() {
    named_barrier_sync<kTiling.consumer_threads() + kWarpSize>(NamedBarrier::Consumers, 1);
  }
  static bool is_ours(const Arguments& arguments, const Sequence& sequence) {
    return sequence.tokens > 0 && sequence.tokens <= arguments.decode_tokens;
  }

  /// First a glance at all of the warp's parts, with their reads in flight together.
  static __forceinline__ void count(const Arguments& arguments, int warp, bool rehearses) {
    const Batch& batch = arguments.batch;
    const int size = part_size(batch);
    const int lane = lane_index();
    int total = 0;  // Of the warp's part with this lane's number.
#pragma unroll 1
    for (int first = warp * size; first < (warp + 1) * size; first += kWarpSize) {
      const auto index_in = [&](int part) { return first + part * kWarps * size + lane; };
      uint32_t busy = 0;
#pragma unroll
      for (int part = 0; part < kOwnParts; ++part)
        busy |= batch.may_have_work(index_in(part)) << part;
#pragma unroll 1
      for (busy = __reduce_or_sync(kAllLanes, busy); busy != 0; busy &= busy - 1) {
        const int part = __ffs(busy) - 1;
        const int more =
            __reduce_add_sync(kAllLanes, cost(arguments, batch.sequence(index_in(part))));
        if (lane == part) total += more;
      }
    }
    if (lane < kOwnParts) SharedMemory<kTiling>::census(rehearses)[warp + lane * kWarps] = total;
  }

  /// A lane checks a sequence, and the warp writes any zeros. A rehearsal only fetches the code.
  template <class Element>
  static __forceinline__ void write_blank_rows(const Arguments& arguments, int warp,
                                               bool rehearses) {
    constexpr uint32_t kRowUnits = kTiling.value_dim / 8;
    const int lane = lane_index();
    const int step = gridDim.y * kWarps;
#pragma unroll 1
    for (int first = warp * gridDim.y + blockIdx.y; first < arguments.batch.size;
         first += step * kWarpSize) {
      const Sequence sequence = arguments.batch.sequence(first + lane * step);
      if (sequence.faulty && !rehearses && blockIdx.x == 0)
        report(arguments.status, Fault::SequenceLength);
      const bool is_blank = !rehearses && is_ours(arguments, sequence) && sequence.keys == 0;
      const Work work = whole_work<kTiling, Mask>(arguments, sequence, 0, blockIdx.x);
      const Rows<kTiling, Element, false> rows(arguments, work, Place<kTiling>(0));
      const int row_count = is_blank ? work.tokens * arguments.pack : 0;
#pragma unroll 1
      for (int index = 0; arguments.lse != nullptr && index < row_count; ++index) {
        const Row row(arguments, index);
        rows.conclude(row, {kNoReference, 0}, row.is_in(work));
      }

      const uint32_t blanks = __ballot_sync(kAllLanes, is_blank);
      const uint32_t units = __reduce_max_sync(kAllLanes, row_count) * kRowUnits;
#pragma unroll 1
      for (uint32_t unit = lane; unit - lane < units; unit += kWarpSize) {
        const Row row(arguments, unit / kRowUnits);
        const int column = unit % kRowUnits * 8;
        const bool exists = row.head < work.heads && rows.has_column(column);
        uint16_t* const of_token_zero =
            rows.output(row) + column - work.first_token * arguments.output_stride;
#pragma unroll 4
        for (int source = 0; source < kWarpSize - __clz(blanks); ++source) {
          const int first_token = __shfl_sync(kAllLanes, work.first_token, source);
          const int tokens = __shfl_sync(kAllLanes, is_blank ? work.tokens : 0, source);
          store_if(exists && row.token < tokens,
                   of_token_zero + first_token * arguments.output_stride, float2{}, float2{});
        }
      }
    }
  }
};

}  // namespace sluice::device::attention
