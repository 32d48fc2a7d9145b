#pragma once

// Rejection sampling among the drafts that follow one token. With p the target and q what a draft
// was drawn from, the draft is accepted with probability min(1, p / q). If it is not, p becomes
// max(p - q, 0), renormalised, for its next sibling or for the draw.

#include "ops/sample/kernels/distribution.cuh"
#include "ops/sample/kernels/options.cuh"

namespace sluice::device {

struct DraftTree {
  struct Rejection {
    int draft;
    float mass;  ///< Of the target, before this draft's share was taken off.
  };

  Draft drafts[kMostDrafts];
  Rejection rejections[kMostDrafts];

  /// The first child of `parent` from `first` on, or -1. With a token, the first that has it.
  [[nodiscard]] int find_child(int count, int parent, int first, int token = -1) const {
#pragma unroll 1
    for (int i = first; i < count; ++i) {
      if (drafts[i].parent == parent && (token < 0 || drafts[i].token == token)) return i;
    }
    return -1;
  }
};

/// What follows a token: an accepted draft, or -1 and a token that was drawn.
struct Verdict {
  int draft;
  int token;
};

/// Tries `child` and its later siblings. The token is -1 if rounding has left nothing to draw from,
/// which takes p and q that are all but equal. The cluster must synchronise between calls.
template <class Logit>
__forceinline__ Verdict judge_drafts(const DrawArguments& arguments, DraftTree& tree, int child,
                                     Distribution<Logit>& target, const uint64_t& seed) {
  int rejected = 0;
  const auto probabilities = [&](int draft) {
    return arguments.draft_probabilities.at<float>(blockIdx.y, draft);
  };
  const auto less = [](float weight, float probability, float mass) {
    return fmaxf(fmaf(-fmaxf(probability, 0), mass, weight), 0);
  };
  const auto to_residual = [&](Values& values, int first) {
#pragma unroll
    for (float& value : values) value = target.weight(value);
#pragma unroll 1
    for (int r = 0; r < rejected; ++r) {
      const auto [draft, mass] = tree.rejections[r];
      const auto q = load_fragment<32>(probabilities(draft), first, arguments.plain.vocabulary);
#pragma unroll
      for (int i = 0; i < kFragmentSize; ++i) {
        values[i] = less(values[i], __uint_as_float(q.words[i]), mass);
      }
    }
  };

#pragma unroll 1
  while (child >= 0) {
    const float mass = rejected == 0 ? target.mass() : target.mass_by(to_residual);
    const Draft draft = tree.drafts[child];
    float weight = target.weight(target.logit(draft.token));
#pragma unroll 1
    for (int r = 0; r < rejected; ++r) {
      const DraftTree::Rejection earlier = tree.rejections[r];
      weight = less(weight, probabilities(earlier.draft)[draft.token], earlier.mass);
    }
    // Strictly less, so that a draw of 0 accepts no token that the target excludes.
    const auto bits = static_cast<float>(TokenNoise(seed ^ kAcceptanceSalt).bits(child));
    if (fminf(bits * 0x1p-32f, 1 - 0x1p-24f) * draft.probability * mass < weight) {
      return {child, draft.token};
    }
    if (!target.is_listed()) prefetch_row(probabilities(child), arguments.plain.vocabulary * 4);
    if (block_thread() == 0) tree.rejections[rejected] = {child, mass};
    ++rejected;
    __syncthreads();
    child = tree.find_child(arguments.drafts, draft.parent, child + 1);
  }
  return {-1, target.draw_by(TokenNoise(seed ^ kResidualSalt), to_residual)};
}

}  // namespace sluice::device
