#pragma once

// Read by the host and by kernels.
//
// Step i of a path moves draft path[i] to the slot of draft i. A path rises, so path[i] >= i, and
// no step overwrites the source of a later one. A thread therefore keeps to its own word of every
// token, and takes the steps in order: nothing has to wait for another thread.

#include "ops/cache/kernels/arguments.cuh"
#ifdef __CUDACC_RTC__
#include "device/sync.cuh"
#endif

namespace sluice::device::cache {

/// There is one for each step of the longest path.
constexpr int kMoveThreads = 256;

struct Move {
  int from = Indices::kNone;  ///< kNone if nothing moves.
  int to = Indices::kNone;
  bool is_valid = true;
};

struct MoveArguments {
  struct Pool {
    Heads heads;
    int64_t layer_pitch;
    uint32_t head_bytes;  ///< 0 if the pool is left out.
  };

  Pool keys, values, scales;
  Indices slots;
  Indices path;
  Indices starts;  ///< Its words may be null.
  int64_t path_stride;
  int drafts;
  int tokens;
  int share;  ///< Each sequence's tokens, if there are no starts.
  uint32_t slot_count;
  uint32_t page_size;
  uint32_t head_count;
  FaultRecord* status;

  [[nodiscard]] Move move_of(int sequence, int step) const {
    const int64_t entry = sequence * path_stride + step;
    const int draft = path[entry];
    const int before = step > 0 ? path[entry - 1] : Indices::kNone;
    const int first = starts.words != nullptr ? starts[sequence] : sequence * share;
    const int end = starts.words != nullptr ? starts[sequence + 1] : first + share;
    if (draft == Indices::kNone) return {};
    if (first < 0 || first > end || end > tokens) return refuse(Fault::SequenceLength);
    const bool rises = draft >= step && draft > before && (step == 0 || before >= 0);
    if (!rises || draft >= end - first - 1) return refuse(Fault::RowIndex);
    if (draft == step) return {};
    const int from = slots[first + 1 + draft];
    const int to = slots[first + 1 + step];
    const bool has_source = is_in_cache(from, slot_count, status);
    return is_in_cache(to, slot_count, status) && has_source ? Move{from, to} : Move{};
  }

  [[nodiscard]] uint8_t* at(const Pool& pool, uint32_t layer, uint32_t slot, uint32_t head) const {
    return pool.heads.at(slot / page_size, slot % page_size, head) + layer * pool.layer_pitch;
  }

 private:
  [[nodiscard]] Move refuse(Fault fault) const {
    report(status, fault);
    return {.is_valid = false};
  }
};

#ifdef __CUDACC_RTC__
/// `index` counts the words of a token's heads.
template <class Word>
__forceinline__ void move_word(const MoveArguments& arguments, const MoveArguments::Pool& pool,
                               uint32_t index, const Move* moves, int steps) {
  constexpr int kInFlight = 4;
  const uint32_t columns = pool.head_bytes / sizeof(Word);
  const auto word = [&](int slot) {
    return reinterpret_cast<Word*>(arguments.at(pool, blockIdx.z, slot, index / columns)) +
           index % columns;
  };
#pragma unroll 1
  for (int first = 0; first < steps; first += kInFlight) {
    Word held[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (moves[first + i].from >= 0) held[i] = *word(moves[first + i].from);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (moves[first + i].from >= 0) *word(moves[first + i].to) = held[i];
    }
  }
}

/// The grid is sequences by parts of a token by layers. A token's words are those of its keys, then
/// those of its values, then its scale.
template <class Word>
__forceinline__ void move_tokens(const MoveArguments& arguments) {
  __shared__ alignas(Move) uint8_t storage[kMoveThreads * sizeof(Move)];
  Move* moves = reinterpret_cast<Move*>(storage);
  pdl_launch_and_wait();
  const int step = threadIdx.x;
  const Move own = step < arguments.drafts ? arguments.move_of(blockIdx.x, step) : Move{};
  moves[step] = own;
  if (__syncthreads_or(!own.is_valid)) return;
  const int steps = __syncthreads_count(
      step < arguments.drafts && arguments.path[blockIdx.x * arguments.path_stride + step] >= 0);

  const uint32_t index = blockIdx.y * kMoveThreads + threadIdx.x;
  const uint32_t key_words = arguments.head_count * arguments.keys.head_bytes / sizeof(Word);
  const uint32_t words =
      key_words + arguments.head_count * arguments.values.head_bytes / sizeof(Word);
  if (index < key_words) {
    move_word<Word>(arguments, arguments.keys, index, moves, steps);
  } else if (index < words) {
    move_word<Word>(arguments, arguments.values, index - key_words, moves, steps);
  } else if (index == words && arguments.scales.head_bytes > 0) {
    move_word<float>(arguments, arguments.scales, 0, moves, steps);
  }
}
#endif

}  // namespace sluice::device::cache
