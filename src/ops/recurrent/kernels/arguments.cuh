#pragma once

// Read by the host and by kernels.

#include "device/vectors.cuh"
#include "ops/recurrent/kernels/batch.cuh"

namespace sluice::device::recurrent {

/// They have the values of the public Recurrence and GatedNorm.
enum class Rule : uint8_t { GatedDelta, Kda, Mamba2 };
enum class Norm : uint8_t { Off, ThenSilu, ThenSigmoid, AfterSilu };

constexpr int kStepThreads = 256;
constexpr int kRowsPerThread = 2;  ///< Of the state, at once.
constexpr int kNormThreads = 256;
constexpr int kNormPasses = 4;
constexpr int kConvThreads = 128;
constexpr int kConvChannels = 4;  ///< For each thread.
constexpr int kTeamThreads = 128;
/// Of 64 rows of 64 values in shared memory.
constexpr int kTileBytes = 64 * 128;
/// Under the root of a query's or a key's L2 norm.
constexpr float kL2Epsilon = 1e-6F;

/// What the kernels are compiled for.
struct Shape {
  Rule rule;
  int key_dim;
  int value_dim;
  int group;  ///< The heads of one key head.
  int conv_width;
  Norm norm;

  [[nodiscard]] constexpr bool is_delta() const { return rule != Rule::Mamba2; }
  [[nodiscard]] constexpr bool is_kda() const { return rule == Rule::Kda; }
  [[nodiscard]] constexpr int key_tiles() const { return divide_up(key_dim, 64); }
  [[nodiscard]] constexpr int value_tiles() const { return divide_up(value_dim, 64); }

  [[nodiscard]] constexpr int norm_width() const {
    return norm == Norm::AfterSilu ? group * value_dim : value_dim;
  }
  /// The threads that share one row of a norm, 8 values at a time.
  [[nodiscard]] constexpr int norm_lanes() const {
    int lanes = 1;
    while (lanes < kNormThreads && 8 * lanes < norm_width()) lanes *= 2;
    return lanes;
  }

  /// The lanes that share one row of the state in a step, and each one's vectors of four.
  [[nodiscard]] constexpr int row_lanes() const { return key_dim > 128 ? 16 : 8; }
  [[nodiscard]] constexpr int row_vectors() const { return divide_up(key_dim, 4 * row_lanes()); }
  /// A step takes the state's rows in rounds.
  [[nodiscard]] constexpr int round_rows() const {
    return kRowsPerThread * kStepThreads / row_lanes();
  }
  [[nodiscard]] constexpr int rounds() const { return divide_up(value_dim, round_rows()); }
  [[nodiscard]] constexpr int round_bytes() const {
    return kStepThreads * kRowsPerThread * row_vectors() * 16;
  }

  /// Heads that are prepared by one block, which share its products of queries and keys.
  [[nodiscard]] constexpr int prepared_heads() const {
    return is_kda() ? 1 : group < 8 ? group : 8;
  }
  /// In floats. The padding keeps a fragment's rows in different banks.
  [[nodiscard]] constexpr int decay_pitch() const { return 64 * key_tiles() + 8; }
  [[nodiscard]] constexpr int prepare_bytes() const {
    return 2 * key_tiles() * kTileBytes + (is_kda() ? kSpan * decay_pitch() * 4 : 2 * kTileBytes) +
           (2 * prepared_heads() + 2) * kSpan * 4;
  }

  /// Of the scan's pipeline: its tiles, then its factors.
  [[nodiscard]] constexpr int stage_tiles() const {
    return (is_kda() ? 3 : 2) * key_tiles() + (is_delta() ? 3 : 2);
  }
  [[nodiscard]] constexpr int stage_bytes() const { return stage_tiles() * kTileBytes + 2048; }
};

/// Rows of 16-bit values.
struct Rows {
  uint16_t* data;
  int64_t stride;

  [[nodiscard]] uint16_t* at(int row, int column) const { return data + row * stride + column; }
};

/// A vector or a matrix whose type is known only at a launch.
struct Floats {
  const void* data;
  int64_t stride;
  FloatType type;

#ifdef __CUDACC_RTC__
  /// Loads come apart from their conversion, so that several are in flight. One that was left out
  /// is all zeros.
  [[nodiscard]] uint32_t bits(int row, int column) const {
    return data != nullptr ? load_float_bits(data, type, row * stride + column) : 0;
  }
  [[nodiscard]] float value(uint32_t bits) const { return float_from_bits(bits, type); }

  /// The same for many at once, with one branch. `offset(i)` counts elements from (row, column).
  template <int kCount>
  __forceinline__ void load(uint32_t (&bits)[kCount], int row, int column,
                            const auto& offset) const {
    const auto load_all = [&](const auto* first) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) bits[i] = (first + (row * stride + column))[offset(i)];
    };
    if (type == FloatType::F32) return load_all(static_cast<const uint32_t*>(data));
    load_all(static_cast<const uint16_t*>(data));
  }
  template <int kCount>
  __forceinline__ void convert(float (&values)[kCount], const uint32_t (&bits)[kCount]) const {
    const int shift = type == FloatType::BF16 ? 16 : 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] =
          type == FloatType::F16 ? F16::to_float(bits[i]) : __uint_as_float(bits[i] << shift);
  }

  [[nodiscard]] const void* address(int row, int column) const {
    return static_cast<const uint16_t*>(data) +
           (row * stride + column) * (type == FloatType::F32 ? 2 : 1);
  }
#endif
};

struct Conv {
  Floats weight;
  Floats bias;
  Rows first_state;  ///< Slot 0: the last inputs, oldest first.
  int64_t slot_stride;

  [[nodiscard]] Rows state(int slot) const {
    return {first_state.data + slot * slot_stride, first_state.stride};
  }
};

struct ConvArguments {
  Batch batch;
  Conv conv;
  Rows input;
  Rows input_gate;
  Rows output_gate;
  Rows output;
  int channels;
};

struct Gates {
  Floats decay;
  Floats beta;
  Floats a_log;  ///< None if decay and beta are activated.
  Floats dt_bias;
  float beta_scale;
  float decay_bound;  ///< 0 for none.
  float min_step;
  float max_step;
};

/// What is prepared for the scan. Each has a row for each head and then each token.
struct Prepared {
  uint16_t* scores;    ///< 64 bf16: how much the token's query sees of each update in its chunk.
  uint16_t* inverse;   ///< 64 bf16: the delta rule's T, times beta.
  float* factors;      ///< Each head has a row of tokens for each Factor.
  uint16_t* decayed;   ///< KDA: the query, the key that reads, and the key that writes.
  float* chunk_decay;  ///< KDA: for each key channel, at a chunk's last token.
  int* snapshots;  ///< For each token, but no head: its snapshot's slot, if that may be written.
};
enum Factor : uint8_t { kQueryReads, kKeyReads, kKeyWrites, kDecaySoFar, kFactors };

struct Arguments {
  Batch batch;
  Conv conv;
  Gates gates;
  Rows input;  ///< For the chunked kernels it is bf16, and convolved.
  int first_query;
  int first_key;
  int first_value;
  int heads;
  int wave;  ///< So many blocks of a step may start before the kernel before has ended.
  float scale;
  float epsilon;
  Floats skip;
  Floats norm_weight;
  Rows gate;
  Rows output;  ///< It holds bf16 until the norm, whatever its type.
  void* state;
  int64_t slot_stride;
  int64_t head_stride;
  int64_t row_stride;
  uint32_t* counters;  ///< Zeros, for each sequence and key head.
  Prepared prepared;

  template <class Storage>
  [[nodiscard]] Storage* state_row(int slot, int head, int row) const {
    return static_cast<Storage*>(state) + slot * slot_stride + head * head_stride +
           row * row_stride;
  }
  [[nodiscard]] int64_t prepared_row(int head, int token) const {
    return int64_t{head} * batch.tokens + token;
  }
  [[nodiscard]] float* factor(int head, int which, int token) const {
    return prepared.factors + prepared_row(head * kFactors + which, token);
  }
};

}  // namespace sluice::device::recurrent
