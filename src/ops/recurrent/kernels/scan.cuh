#pragma once

// Carries the state through a sequence's chunks. A block has 64 value channels of one head, which
// no other channel affects. One team loads, and the other keeps the state S [value, key] in its
// accumulators. With tokens as columns, each result is the A operand of the next product:
//
//   U = (V - S K^T) inverse^T        O = S Q^T + U scores^T        S <- decay S + U K
//
// So no warp needs a result of another.

#include "device/pipeline.cuh"
#include "device/predicated.cuh"
#include "ops/recurrent/kernels/gates.cuh"
#include "ops/recurrent/kernels/spans.cuh"
#include "ops/recurrent/kernels/tiles.cuh"

namespace sluice::device::recurrent {

/// Offsets in a stage of the pipeline.
template <Shape kShape>
struct Stage {
  static constexpr int kKeyBytes = kShape.key_tiles() * kTileBytes;
  static constexpr int kQueries = 0;
  static constexpr int kReadingKeys = kKeyBytes;
  static constexpr int kWritingKeys = kReadingKeys + (kShape.is_kda() ? kKeyBytes : 0);
  static constexpr int kValues = kWritingKeys + kKeyBytes;
  static constexpr int kScores = kValues + kTileBytes;
  static constexpr int kInverse = kScores + kTileBytes;
  static constexpr int kTokenFactors = kShape.stage_tiles() * kTileBytes;
  static constexpr int kChannelDecays = kTokenFactors + kFactors * kSpan * 4;
};

struct Slice {
  int head;
  int first_value;
};

template <Shape kShape>
__forceinline__ void request_chunk(const Arguments& arguments, Slice slice, const Chunks& chunk,
                                   uint32_t stage) {
  using At = Stage<kShape>;
  const Prepared& prepared = arguments.prepared;
  const int64_t row = arguments.prepared_row(slice.head, chunk.first);
  const auto input = [&](int column) {
    return Rows{arguments.input.at(chunk.first, column), arguments.input.stride};
  };
  const auto request_keys = [&](int offset, const Rows& rows) {
    request_tiles<kShape.key_tiles()>(stage + offset, rows, chunk.tokens, kShape.key_dim);
  };
  const int thread = threadIdx.x % kTeamThreads;
  if constexpr (kShape.is_kda()) {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      request_keys(i * At::kKeyBytes,
                   {prepared.decayed + (3 * row + i) * kShape.key_dim, 3 * kShape.key_dim});
    }
    const float* const decays = prepared.chunk_decay + (row + chunk.tokens - 1) * kShape.key_dim;
    cp_async<4>(stage + At::kChannelDecays + 4 * thread, decays + thread % kShape.key_dim, 4);
  } else {
    const int key_head = slice.head / kShape.group * kShape.key_dim;
    request_keys(At::kQueries, input(arguments.first_query + key_head));
    request_keys(At::kReadingKeys, input(arguments.first_key + key_head));
  }
  request_tiles<1>(stage + At::kValues,
                   input(arguments.first_value + slice.head * kShape.value_dim + slice.first_value),
                   chunk.tokens,
                   kShape.value_dim % 64 == 0 ? 64 : kShape.value_dim - slice.first_value);
  request_tiles<1>(stage + At::kScores, {prepared.scores + row * kSpan, kSpan}, chunk.tokens,
                   kSpan);
  if constexpr (kShape.is_delta())
    request_tiles<1>(stage + At::kInverse, {prepared.inverse + row * kSpan, kSpan}, chunk.tokens,
                     kSpan);
#pragma unroll
  for (int at = thread, i = 0; i < kFactors * kSpan / kTeamThreads; at += kTeamThreads, ++i) {
    const int token = chunk.first + at % kSpan;
    cp_async<4>(stage + At::kTokenFactors + 4 * at,
                arguments.factor(slice.head, at / kSpan, min(token, chunk.last())),
                token <= chunk.last() ? 4 : 0);
  }
}

/// Each warp has 16 value channels.
template <Shape kShape, class Output, class State, bool kWgmma>
class ChunkedState {
 public:
  __forceinline__ ChunkedState(const Arguments& arguments, Slice slice, int initial)
      : arguments_(arguments), slice_(slice) {
    for_each_pair(initial, [&](float* own, const Storage* stored, bool is_inside) {
      Pair pair{};
      if (is_inside && initial != kNoSlot) pair = *reinterpret_cast<const Pair*>(stored);
      if constexpr (sizeof(Storage) == 4) {
        own[0] = pair.x, own[1] = pair.y;
      } else {
        own[0] = State::to_float(pair), own[1] = State::to_float(pair >> 16);
      }
    });
  }

  __forceinline__ void store(int slot) {
    for_each_pair(slot, [](const float* own, Storage* stored, bool is_inside) {
      store_if(is_inside, stored, State::pair(own[0], own[1]));
    });
  }

  __forceinline__ void advance(const Chunks& chunk, uint32_t stage, const auto& before_stores) {
    float known[32], outputs[32];
    uint32_t rounded[kPart / 4], updates[16], writes[16];
#pragma unroll
    for (int first = 0; first < kKeys; first += kPart) {
      if (first > 0) Mma::template wait<0>(outputs), pin(rounded);
#pragma unroll
      for (int i = 0; i < kPart / 4; ++i)
        rounded[i] = BF16::pair(state_[first / 2 + 2 * i], state_[first / 2 + 2 * i + 1]);
      pin(rounded);
      decay(chunk, stage, first);
      if constexpr (kShape.is_delta())
        Mma::template start<64, kPart / 16, false>(known, rounded, stage + At::kReadingKeys, false);
      Mma::template start<64, kPart / 16, false>(
          outputs, rounded, stage + At::kQueries + first / 64 * kTileBytes, first > 0);
    }
    load_values(updates, stage);
    if constexpr (kShape.is_delta()) {
      Mma::template wait<1>(known);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float2 value = unpack<BF16>(updates[i]), factor = factors(stage, kKeyReads, i);
        updates[i] = BF16::pair(fmaf(-factor.x, known[2 * i], value.x),
                                fmaf(-factor.y, known[2 * i + 1], value.y));
      }
      pin(updates);
      Mma::template start<64, 4, false>(known, updates, stage + At::kInverse, false);
    }
    Mma::template wait<kShape.is_delta()>(outputs);
    pin(rounded);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 factor = factors(stage, kQueryReads, i);
      outputs[2 * i] *= factor.x, outputs[2 * i + 1] *= factor.y;
    }
    pin(outputs);
    if constexpr (kShape.is_delta()) {
      Mma::template wait<0>(known);
      pin(updates);
#pragma unroll
      for (int i = 0; i < 16; ++i) updates[i] = BF16::pair(known[2 * i], known[2 * i + 1]);
    }
    pin(updates);
    Mma::template start<64, 4, false>(outputs, updates, stage + At::kScores, true);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 update =
          kShape.is_delta() ? float2{known[2 * i], known[2 * i + 1]} : unpack<BF16>(updates[i]);
      const float2 factor = factors(stage, kKeyWrites, i);
      writes[i] = BF16::pair(update.x * factor.x, update.y * factor.y);
    }
    pin(writes);
    Mma::template start<kKeys, 4, true>(state_, writes, stage + At::kWritingKeys, true);
    before_stores();
    Mma::template wait<1>(outputs);
    write_outputs(outputs, chunk, stage + At::kValues);
    Mma::template wait<0>(state_);
    pin(updates), pin(writes);
  }

 private:
  using At = Stage<kShape>;
  using Mma = TeamMma<kWgmma>;
  using Storage = typename State::Storage;
  using Pair = Choose<sizeof(Storage) == 4, float2, uint32_t>;
  static constexpr int kKeys = 64 * kShape.key_tiles();
  /// The keys whose state is rounded at once. All of a wide one would not fit in registers.
  static constexpr int kPart = kKeys > 128 ? 64 : kKeys;

  /// Of the accumulators' pair i.
  static float2 pair_at(uint32_t floats, int i) {
    return shared_pointer<float2>(floats)[i / 2 * 4 + lane_index() % 4];
  }
  static float2 factors(uint32_t stage, Factor which, int i) {
    return pair_at(stage + At::kTokenFactors + which * kSpan * 4, i);
  }
  [[nodiscard]] int first_value() const {
    return slice_.first_value + threadIdx.x / kWarpSize * 16;
  }
  static bool has_value(int value) {
    return kShape.value_dim % 64 == 0 || value < kShape.value_dim;
  }

  __forceinline__ void for_each_pair(int slot, const auto& visit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int value = first_value() + Fragment::row(half);
      Storage* const row =
          arguments_.state_row<Storage>(slot, slice_.head, value) + lane_index() % 4 * 2;
#pragma unroll
      for (int key = 0; key < kShape.key_dim; key += 8)
        visit(state_ + key / 2 + 2 * half, row + key, has_value(value));
    }
  }

  static __forceinline__ void load_values(uint32_t (&values)[16], uint32_t stage) {
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const Fragment own =
          Fragment::load_transposed(stage + At::kValues, block, threadIdx.x / kWarpSize);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[4 * block + i] = own.words[i];
    }
  }

  /// Of one part. ptxas would not let this overlap an MMA.
  __forceinline__ void decay(const Chunks& chunk, uint32_t stage, int first) {
    const float whole =
        shared_pointer<float>(stage + At::kTokenFactors)[kDecaySoFar * kSpan + chunk.tokens - 1];
#pragma unroll
    for (int i = first / 4; i < (first + kPart) / 4; ++i) {
      const float2 factor =
          kShape.is_kda() ? pair_at(stage + At::kChannelDecays, i) : float2{whole, whole};
      state_[2 * i] *= factor.x, state_[2 * i + 1] *= factor.y;
    }
    pin(state_);
  }

  /// They are transposed where the warp's values were.
  __forceinline__ void write_outputs(const float (&outputs)[32], const Chunks& chunk,
                                     uint32_t tile) const {
    const int warp = threadIdx.x / kWarpSize, row = lane_index() / 2, half = lane_index() % 2;
    __syncwarp();
#pragma unroll
    for (int block = 0; block < 4; ++block)
      Fragment::of<Output>(outputs + 8 * block)
          .template store_transposed<kWgmma>(tile, block, warp);
    __syncwarp();
    const int value = first_value() + 8 * half;
    uint16_t* own = arguments_.output.at(chunk.first + row, slice_.head * kShape.value_dim + value);
    const uint32_t staged = vector_address(tile, row, 2 * warp + half);
    float4 vectors[4];
#pragma unroll
    for (int block = 0; block < 4; ++block)
      vectors[block] = *shared_pointer<float4>(staged + block * 16 * 128);
#pragma unroll
    for (int block = 0; block < 4; ++block, own += 16 * arguments_.output.stride) {
      const auto [x, y, z, w] = vectors[block];
      store_if(16 * block + row < chunk.tokens && has_value(value), own, float2{x, y},
               float2{z, w});
    }
  }

  const Arguments& arguments_;
  Slice slice_;
  float state_[kKeys / 2] = {};
};

/// The rows of the grid take turns at the live sequences that are not stepped through.
__forceinline__ void for_each_long_sequence(const Batch& batch, const auto& visit) {
  uint32_t turn = 0;
#pragma unroll 1
  for (int base = 0; base < batch.size; base += kWarpSize) {
    const int at = base + lane_index();
    const Sequence own = batch[min(at, batch.size - 1)];
    const bool is_long = at < batch.size && own.uses_slots() && own.tokens > kMostSteps;
#pragma unroll 1
    for (uint32_t lanes = __ballot_sync(kAllLanes, is_long); lanes != 0; lanes &= lanes - 1) {
      if (turn++ % gridDim.y != blockIdx.y) continue;
      const int index = base + __ffs(lanes) - 1;
      const Sequence sequence = batch[index];
      if (is_live(batch, index, sequence)) visit(sequence);
    }
  }
}

template <Shape kShape, class Output, class State, bool kWgmma, int kStages>
__forceinline__ void scan(const Arguments& arguments) {
  constexpr int kPitch = kShape.stage_bytes();
  auto pipeline =
      Pipeline<PipelineLayout{kStages, 0, kPitch, kStages * kPitch, Addressing::Direct}>::start();
  if (threadIdx.x == 0) pipeline.init(kTeamThreads, kTeamThreads);
  __syncthreads();
  pdl_launch_and_wait();
  const Batch& batch = arguments.batch;
  const Slice slice{static_cast<int>(blockIdx.x / kShape.value_tiles()),
                    static_cast<int>(blockIdx.x % kShape.value_tiles() * 64)};
  if (warp_index() >= kTeamThreads / kWarpSize) {
    for_each_long_sequence(batch, [&](const Sequence& sequence) SLUICE_INLINE {
      for (Chunks chunk(batch, sequence.first, sequence.first + sequence.tokens); chunk.next();) {
        pipeline.wait_until_empty();
        request_chunk<kShape>(arguments, slice, chunk, pipeline.buffer());
        cp_async_arrive(pipeline.full());
        pipeline.advance();
      }
    });
    return cp_async_wait_all();
  }
  for_each_long_sequence(batch, [&](const Sequence& sequence) SLUICE_INLINE {
    ChunkedState<kShape, Output, State, kWgmma> state(arguments, slice, sequence.initial);
    const int end = sequence.first + sequence.tokens;
    if constexpr (kWgmma) pipeline.wait_until_full(), fence_proxy_async();
    for (Chunks chunk(batch, sequence.first, end); chunk.next();) {
      if constexpr (!kWgmma) pipeline.wait_until_full();
      // The proxy fence waits for earlier stores, so the next chunk's comes before this one's.
      state.advance(chunk, pipeline.buffer(), [&] {
        static_assert(!kWgmma || kStages > 1);
        auto next = pipeline;
        next.advance();
        if (kWgmma && chunk.last() + 1 < end) next.wait_until_full(), fence_proxy_async();
      });
      pipeline.empty().arrive();
      pipeline.advance();
      const int slot = chunk.has_snapshot() ? arguments.prepared.snapshots[chunk.last()] : kNoSlot;
      if (slot != kNoSlot) state.store(slot);
    }
    state.store(sequence.slot);
  });
}

}  // namespace sluice::device::recurrent
