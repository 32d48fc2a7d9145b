#pragma once

// Each warp groups the tokens of its window by adapter, in registers, so no sort precedes the
// kernels. blockIdx.z is the window, and the blocks along y take its groups in turn.

#include "device/sync.cuh"
#include "device/unroll.cuh"
#include "ops/lora/kernels/arguments.cuh"

namespace sluice::device::lora {

/// Tokens with one adapter. Those with none have a rank of 0.
struct Group {
  int count;  ///< 0 past the last group.
  int slot;
  int rank;
  int member;  ///< In lane i, the group's token i.

  /// By the whole warp. It is some token of the window if i is past the count.
  [[nodiscard]] int64_t token(int i) const { return __shfl_sync(kAllLanes, member, i); }
};

template <int kGroupTokens>
class Window {
 public:
  /// What a lane's place in the groups depends on, as it is stored.
  struct Words {
    int low;
    int high;
    int rank;
  };

  Window(const Assignment& assignment, bool skips_plain_tokens)
      : assignment_(assignment), skips_plain_tokens_(skips_plain_tokens) {}

  __forceinline__ void read() {
    read_id(words_);
    const bool fits = !assignment_.adapters.wide || words_.high == words_.low >> 31;
    id_ = fits ? words_.low : Indices::kNone - 1;
    read_rank(words_);
    rank_ = assignment_.allows_rank(words_.rank) ? words_.rank : 0;

    const bool is_skipped = token() >= assignment_.tokens || (rank_ == 0 && skips_plain_tokens_);
    peers_ = __match_any_sync(kAllLanes, is_skipped ? -2 : rank_ == 0 ? -1 : id_);
    const uint32_t below = (1U << lane_index()) - 1;
    leaders_ = __ballot_sync(kAllLanes, !is_skipped && __popc(peers_ & below) % kGroupTokens == 0);
  }

  /// Its loads do not depend on each other, and nothing waits for them until is_stale().
  [[nodiscard]] __forceinline__ Words read_again() const {
    Words words;
    read_id(words);
    read_rank(words);
    return words;
  }
  [[nodiscard]] bool is_stale(const Words& now) const {
    return __any_sync(kAllLanes,
                      now.low != words_.low || now.high != words_.high || now.rank != words_.rank);
  }

  [[nodiscard]] __forceinline__ Group group(int index) const {
    if (index >= __popc(leaders_)) return {};
    const int leader = nth_bit(leaders_, index);
    const uint32_t members = __shfl_sync(kAllLanes, peers_, leader) >> leader << leader;
    const int rank = __shfl_sync(kAllLanes, rank_, leader);
    const int slot = __shfl_sync(kAllLanes, id_, leader);
    return {min(__popc(members), kGroupTokens), rank > 0 ? slot : 0, rank,
            first_token() + nth_bit(members, lane_index())};
  }

  void report_faults() const {
    if (id_ != Indices::kNone &&
        !(assignment_.has_slot(id_) && assignment_.allows_rank(words_.rank))) {
      report(assignment_.faults, Fault::MatrixIndex);
    }
  }

  static int first_token() { return blockIdx.z * kWindow; }
  static int token() { return first_token() + lane_index(); }

 private:
  /// It bypasses L1, which would keep a value from before the PDL wait.
  static int load(const int* word) { return *static_cast<const volatile int*>(word); }

  void read_id(Words& words) const {
    const auto [ids, wide] = assignment_.adapters;
    words.low = words.high = Indices::kNone;
    if (token() >= assignment_.tokens) return;
    words.low = load(ids + (token() << wide));
    if (wide) words.high = load(ids + 2 * token() + 1);
  }
  void read_rank(Words& words) const {
    words.rank = assignment_.has_slot(id_) ? assignment_.pool_rank : 0;
    if (words.rank > 0 && assignment_.ranks != nullptr) words.rank = load(assignment_.ranks + id_);
  }

  /// The place of the set bit that has n set bits below it.
  static int nth_bit(uint32_t bits, int n) {
    int place = 0;
#pragma unroll
    for (int width = 16; width > 0; width /= 2) {
      const int count = __popc(bits >> place & ((1U << width) - 1));
      if (n >= count) n -= count, place += width;
    }
    return place;
  }

  const Assignment& assignment_;
  const bool skips_plain_tokens_;
  Words words_{};
  int id_ = 0;
  int rank_ = 0;
  uint32_t peers_ = 0;
  uint32_t leaders_ = 0;  ///< The first token of each group.
};

/// Has the PDL wait, and calls work.multiply(), then work.finish(), for each group of this block.
///
/// With kGuesses, the ids are also read before the wait, for work.prefetch(). The first group is
/// then multiplied while they are read again, which takes a round trip to L2 off the critical path.
/// A wrong guess costs only time: multiply() writes no memory and has no barrier.
template <int kGroupTokens, bool kGuesses, class Work>
__forceinline__ void for_each_group(const Assignment& assignment, bool skips_plain_tokens,
                                    Work& work) {
  Window<kGroupTokens> window(assignment, skips_plain_tokens);
  if constexpr (!kGuesses) pdl_wait();
  window.read();
  int index = blockIdx.y;
  Group group = window.group(index);
  typename Window<kGroupTokens>::Words now{};
  if constexpr (kGuesses) {
    work.prefetch(group);
    pdl_wait();
    now = window.read_again();
  }
  bool is_guess = kGuesses;
#pragma unroll 1
  while (true) {
    typename Work::Sums sums{};
    if (group.count > 0) work.multiply(group, sums);
    if (is_guess && window.is_stale(now)) {
      window.read();
    } else if (group.count > 0) {
      work.finish(group, sums);
      index += gridDim.y;
    } else {
      break;
    }
    is_guess = false;
    group = window.group(index);
  }
  if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x < kWarpSize) window.report_faults();
}

/// Zeros unless it exists.
template <class Vector>
Vector load_or_zero(bool exists, const uint16_t* values) {
  Vector vector{};
  if (exists) vector = *reinterpret_cast<const Vector*>(values);
  return vector;
}

}  // namespace sluice::device::lora
