#pragma once

// Speculative decoding's mask. A sequence's first query is the root of a tree, and the others are
// its drafts. A draft sees the keys up to the root, its ancestors and itself. To a window or a
// chunk, its position is the root's plus its depth.

#include "attention/kernels/masks.cuh"
#include "device/faults.cuh"

namespace sluice::device::attention {

template <int kChunk>
struct TreeMask : WindowMask<kChunk> {
  using Window = WindowMask<kChunk>;
  using Window::common;

  static TreeMask of(const Arguments& arguments, const Work& work) {
    TreeMask mask{Window::of(arguments, work)};
    if (work.tree.token > 0) mask.common.end -= work.tree.token;
    return mask;
  }

  static __forceinline__ uint32_t seen_by(const Arguments& arguments, const Work& work, Row row,
                                          int first_key) {
    if (work.tree.token < 0) return Window::seen_by(arguments, work, row, first_key);
    return Sight(arguments, work, row).from(first_key);
  }

  template <int kScores>
  __forceinline__ void apply(const Arguments& arguments, const Work& work, int first_row,
                             int first_key, float (&scores)[kScores]) const {
    if (this->sees_all(first_key, 2 * kScores)) return;
    if (work.tree.token < 0) return Window::apply(arguments, work, first_row, first_key, scores);
    const int lane = lane_index();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Sight sight(arguments, work, Row(arguments, first_row + lane / 4 + 8 * half));
#pragma unroll
      for (int first = 0; first < kScores / 2; first += 8) {
        const uint32_t seen = sight.from(first_key + 4 * first + lane % 4 * 2);
#pragma unroll
        for (int i = 0; i < min(8, kScores / 2 - first); ++i) {
          if ((seen >> i / 2 * 8 + i % 2 & 1) == 0)
            scores[2 * first + i / 2 * 4 + 2 * half + i % 2] = minus_infinity();
        }
      }
    }
  }

 private:
  /// The keys of one row.
  struct Sight {
    KeyRange prefix;      ///< It ends after the root.
    uint64_t drafts = 0;  ///< A bit for each key from there on.

    __forceinline__ Sight(const Arguments& arguments, const Work& work, Row row) {
      const int* parents = arguments.trees.parents + work.tree.sequence * arguments.trees.stride;
      int depth = 0;
#pragma unroll 1
      for (int draft = work.tree.token + min(row.token, work.tokens - 1) - 1; draft >= 0; ++depth) {
        drafts |= uint64_t{1} << draft;
        const int parent = parents[draft];
        const bool is_earlier = parent >= -1 && parent < draft;
        if (!is_earlier) report(arguments.status, Fault::RowIndex);
        draft = is_earlier ? parent : -1;
      }
      const int root = work.position - work.tree.token;
      prefix = {Window::visible(arguments.batch, root + depth, root, work.live.end).begin,
                root + 1};
      // Ancestors that the window has left behind.
#pragma unroll 1
      for (int position = prefix.end; position < prefix.begin && drafts != 0; ++position)
        drafts &= drafts - 1;
    }

    /// A bit for each of 32 keys.
    [[nodiscard]] uint32_t from(int key) const {
      const int draft = key - prefix.end;
      const uint64_t ancestors = draft >= kMostDrafts ? 0
                                 : draft >= 0         ? drafts >> draft
                                                      : drafts << min(-draft, 32);
      return bits_of(prefix, key) | static_cast<uint32_t>(ancestors);
    }
  };
};

}  // namespace sluice::device::attention
