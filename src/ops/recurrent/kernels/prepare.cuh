#pragma once

// All of a chunk that does not depend on the state, for all chunks at once. With G the running sum
// of log decays, D[i, j] = exp(G[i] - G[j]) for j <= i, and unit queries and keys:
//
//   scores  = Q K^T * D          inverse = (I + strictly_lower(beta K K^T * D))^-1 beta
//
// Queries and keys stay as they came. Their norms and decays go into factors for each token, which
// the scan applies to its sums. Only KDA needs decayed copies of them.

#include "device/warp.cuh"
#include "ops/recurrent/kernels/inverse.cuh"
#include "ops/recurrent/kernels/products.cuh"
#include "ops/recurrent/kernels/spans.cuh"

namespace sluice::device::recurrent {

/// A block has one span, and some heads of one key head.
template <Shape kShape>
struct Preparation {
  static constexpr int kHeads = kShape.prepared_heads();
  static constexpr int kKeyBytes = kShape.key_tiles() * kTileBytes;
  static constexpr int kPitch = kShape.decay_pitch();

  struct Shared {
    uint8_t queries[kKeyBytes];
    uint8_t keys[kKeyBytes];
    union {
      uint8_t scratch[2][kTileBytes];  ///< For the inverse, and for results on their way out.
      float channel_sums[kShape.is_kda() ? kSpan * kPitch : 1];
    };
    float sums[kHeads][kSpan];  ///< G in base 2. KDA's is zero, and `channel_sums` instead.
    float betas[kHeads][kSpan];
    float query_factors[kSpan];
    float key_factors[kSpan];
  };
  static_assert(sizeof(Shared) == kShape.prepare_bytes());

  const Arguments& arguments;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  int warp = warp_index();

  __forceinline__ void run() const {
    pdl_launch_and_wait();
    constexpr int kParts = divide_up(kShape.group, kHeads);
    const int blocks = arguments.heads / kShape.group * kParts;
    const int key_head = blockIdx.x % blocks / kParts, part = blockIdx.x % blocks % kParts;
    const Span span = find_span(arguments.batch, blockIdx.x / blocks, kMostSteps);
    if (!span.is_live) return;
    for (Chunks chunk(arguments.batch, span.first, span.end); chunk.next();) {
      prepare(chunk, key_head, key_head * kShape.group + part * kHeads,
              min(kHeads, kShape.group - part * kHeads));
      if (!chunk.has_snapshot() || blockIdx.x % blocks != 0 || warp != 0) continue;
      const int slot = checked_snapshot(arguments.batch, span.index, chunk.last(), true);
      if (lane_index() == 0) arguments.prepared.snapshots[chunk.last()] = slot;
    }
  }

 private:
  __forceinline__ void prepare(const Chunks& chunk, int key_head, int first_head, int heads) const {
    const auto request = [&](const uint8_t* tiles, int first) {
      const Rows rows{arguments.input.at(chunk.first, first + key_head * kShape.key_dim),
                      arguments.input.stride};
      request_tiles<kShape.key_tiles()>(shared_address(tiles), rows, chunk.tokens, kShape.key_dim);
    };
    request(shared.queries, arguments.first_query);
    request(shared.keys, arguments.first_key);
    for (int i = warp; i < heads; i += 4) sum_decays(chunk, first_head + i, i);
    if constexpr (kShape.is_kda()) sum_channel_decays(chunk, first_head);
    cp_async_wait_all();
    __syncthreads();

    Products<kShape> products{shared_address(shared.queries), shared_address(shared.keys), warp};
    products.multiply();
    write_unit_factors(products);
    if constexpr (kShape.is_kda()) {
      write_decayed(chunk, first_head);
      products.multiply_decayed(shared.channel_sums);
    }
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < heads; ++i) {
      write_factors(chunk, first_head + i, shared.sums[i], shared.betas[i]);
      write_matrices(chunk, products, first_head + i, shared.sums[i], shared.betas[i]);
      if (kShape.is_delta() || i == heads - 1) __syncthreads();
    }
  }

  /// By a warp, two tokens to a lane.
  __forceinline__ void sum_decays(const Chunks& chunk, int head, int place) const {
    const auto load = [&](int i) {
      return Gate<kShape>::load(arguments.gates,
                                min(chunk.first + 2 * lane_index() + i, chunk.last()), head);
    };
    const Gate<kShape> gates[] = {load(0), load(1)};
    float logs[2], betas[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool exists = 2 * lane_index() + i < chunk.tokens;
      logs[i] = exists && !kShape.is_kda() ? to_log2_decay(gates[i].log_decay()) : 0;
      betas[i] = exists ? gates[i].beta() : 0;
    }
    const float sum = inclusive_sum<float>(logs[0] + logs[1]);
    reinterpret_cast<float2*>(shared.sums[place])[lane_index()] = {sum - logs[1], sum};
    reinterpret_cast<float2*>(shared.betas[place])[lane_index()] = {betas[0], betas[1]};
  }

  /// A channel to a thread.
  __forceinline__ void sum_channel_decays(const Chunks& chunk, int head) const {
    const int channel = threadIdx.x;
    if (channel >= 64 * kShape.key_tiles()) return;
    const auto gate =
        Gate<kShape>::load(arguments.gates, chunk.first, head, min(channel, kShape.key_dim - 1));
    const Floats& decay = arguments.gates.decay;
    constexpr int kInFlight = 32;
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < kSpan; first += kInFlight) {
      uint32_t loaded[kInFlight];
      decay.load(loaded, chunk.first, gate.column,
                 [&](int i) { return min(first + i, chunk.tokens - 1) * decay.stride; });
      float logs[kInFlight];
      decay.convert(logs, loaded);
      gate.to_log_decays(logs);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        sum += first + i < chunk.tokens ? to_log2_decay(logs[i]) : 0;
        shared.channel_sums[(first + i) * kPitch + channel] = sum;
      }
    }
    if (channel >= kShape.key_dim) return;
    const int64_t row = arguments.prepared_row(head, chunk.last());
    arguments.prepared.chunk_decay[row * kShape.key_dim + channel] = fast_exp2(sum);
  }

  __forceinline__ void write_unit_factors(const Products<kShape>& products) const {
    const auto unit = [](float squares) {
      return kShape.is_delta() ? rsqrtf(squares + kL2Epsilon) : 1;
    };
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = Fragment::row(i / 2);
      if (i / 4 != i / 2 % 2 || row != Fragment::column(i / 2) + i % 2) continue;
      shared.query_factors[16 * warp + row] = arguments.scale * unit(products.query_query[i]);
      shared.key_factors[16 * warp + row] = unit(products.key_key[0][i]);
    }
  }

  __forceinline__ void write_decayed(const Chunks& chunk, int head) const {
    constexpr int kVectors = kShape.key_dim / 8;
#pragma unroll 2
    for (int at = threadIdx.x; at < chunk.tokens * kVectors; at += kTeamThreads) {
      const int row = at / kVectors, vector = at % kVectors;
      struct alignas(16) Words {
        uint32_t words[4];
      };
      struct alignas(16) Sums {
        float2 pairs[4];
      };
      const auto words_of = [&](const uint8_t* tiles) {
        return *shared_pointer<Words>(vector_address(shared_address(tiles), row, vector));
      };
      const auto sums_of = [&](int token) {
        return reinterpret_cast<const Sums*>(shared.channel_sums + token * kPitch)[vector];
      };
      const Words queries = words_of(shared.queries), keys = words_of(shared.keys);
      const Sums own = sums_of(row), last = sums_of(kSpan - 1);
      Words results[3];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto times = [](uint32_t word, float first, float second) {
          const float2 values = unpack<BF16>(word);
          return BF16::pair(values.x * first, values.y * second);
        };
        const auto [x, y] = own.pairs[i];
        const float2 since{fast_exp2(x), fast_exp2(y)};
        results[0].words[i] = times(queries.words[i], since.x, since.y);
        results[1].words[i] = times(keys.words[i], since.x, since.y);
        results[2].words[i] =
            times(keys.words[i], fast_exp2(last.pairs[i].x - x), fast_exp2(last.pairs[i].y - y));
      }
      Words* const stored = reinterpret_cast<Words*>(arguments.prepared.decayed) +
                            arguments.prepared_row(head, chunk.first + row) * 3 * kVectors;
#pragma unroll
      for (int i = 0; i < 3; ++i) stored[i * kVectors + vector] = results[i];
    }
  }

  __forceinline__ void write_factors(const Chunks& chunk, int head, const float* sums,
                                     const float* betas) const {
    const int row = threadIdx.x;
    if (row >= chunk.tokens) return;
    const auto write = [&](Factor which, float value) {
      *arguments.factor(head, which, chunk.first + row) = value;
    };
    const float decay = fast_exp2(sums[row]);
    write(kQueryReads, shared.query_factors[row] * decay);
    write(kKeyReads, shared.key_factors[row] * decay);
    write(kKeyWrites, (kShape.is_delta() ? shared.key_factors : betas)[row] *
                          fast_exp2(sums[kSpan - 1] - sums[row]));
    write(kDecaySoFar, decay);
  }

  /// Mamba2 has no inverse: its step goes into the scores' columns, and D into their diagonal.
  __forceinline__ void write_matrices(const Chunks& chunk, const Products<kShape>& products,
                                      int head, const float* sums, const float* betas) const {
    const float skip = kShape.is_delta() ? 0 : arguments.skip.value(arguments.skip.bits(0, head));
    float scores[4][8] = {}, lower[4][8] = {};
    for_each_value([&](int d, int i, int row, int column) {
      const float decay = kShape.is_kda() ? 1 : fast_exp2(sums[row] - sums[column]);
      const float seen = decay * (kShape.is_delta() ? shared.key_factors : betas)[column];
      const float score = products.query_key[d][i] * shared.query_factors[row] * seen;
      const float overlap = products.key_key[d][i] * (shared.key_factors[row] * betas[row]) * seen;
      scores[d][i] = d > 0 || column < row ? score : column == row ? score + skip : 0;
      lower[d][i] = d > 0 || column < row ? overlap : 0;
    });
    write_rows(chunk, head, arguments.prepared.scores, scores);
    if constexpr (kShape.is_delta()) {
      invert(lower, warp, shared_address(shared.scratch[0]));
      for_each_value([&](int d, int i, int /*row*/, int column) { lower[d][i] *= betas[column]; });
      write_rows(chunk, head, arguments.prepared.inverse, lower);
    }
  }

  /// Of the warp's blocks, up to the diagonal.
  __forceinline__ void for_each_value(const auto& visit) const {
#pragma unroll
    for (int d = 0; d < 4; ++d) {
      if (d > warp) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        visit(d, i, 16 * warp + Fragment::row(i / 2),
              16 * (warp - d) + Fragment::column(i / 2) + i % 2);
      }
    }
  }

  /// The blocks that would lie left of the matrix are zeros, and wrap round to its right.
  __forceinline__ void write_rows(const Chunks& chunk, int head, uint16_t* matrix,
                                  const float (&blocks)[4][8]) const {
    const uint32_t staging = shared_address(shared.scratch[1]);
#pragma unroll
    for (int d = 0; d < 4; ++d) Fragment::of<BF16>(blocks[d]).store(staging, warp, (warp - d) & 3);
    __syncwarp();
    uint4* const rows =
        reinterpret_cast<uint4*>(matrix) + arguments.prepared_row(head, chunk.first) * 8;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int row = 16 * warp + 4 * pass + lane_index() / 8, vector = lane_index() % 8;
      const uint4 values = *shared_pointer<uint4>(vector_address(staging, row, vector));
      if (row < chunk.tokens) rows[8 * row + vector] = values;
    }
    __syncwarp();
  }
};

}  // namespace sluice::device::recurrent
