#include "core/sizes.hpp"
#include "runtime/operands.hpp"

// Two elements meet where the steps along one view's axes, less those along the other's, add up to
// the distance between the views. All is counted in nibbles, for FP4's sake.

namespace sluice {
namespace {

class OverlapSearch {
 public:
  void add(const TensorView& view, int sign) {
    const int64_t width = bit_width(view.dtype) / 4;
    add_steps(sign, width - 1);
    for (int axis = 0; axis < view.rank(); ++axis) {
      add_steps(checked_mul(view.strides[axis], sign * width), view.shape[axis] - 1);
    }
  }

  bool reaches(int64_t distance) {
    if (distance < least_ || distance > most_) return false;
    std::ranges::sort(terms_.begin(), terms_.begin() + count_, std::greater(), &Term::stride);
    return search(0, distance - least_, most_ - least_);
  }

 private:
  /// From 0 to `steps` times a positive stride.
  struct Term {
    int64_t stride;
    int64_t steps;
  };

  void add_steps(int64_t stride, int64_t steps) {
    if (stride == 0 || steps == 0) return;
    int64_t& end = stride < 0 ? least_ : most_;
    end = checked_add(end, checked_mul(stride, steps));
    terms_[count_++] = {std::abs(stride), steps};
  }

  /// Whether the terms from `index` on, which add up to at most `span`, can make `target`.
  bool search(int index, int64_t target, int64_t span) {
    if (target == 0 || --patience_ < 0) return true;
    auto [stride, steps] = terms_[index];
    while (++index < count_ && terms_[index].stride == stride) steps += terms_[index].steps;
    span -= stride * steps;
    for (int64_t taken = std::min(steps, target / stride);
         taken >= 0 && target - taken * stride <= span; --taken) {
      if (search(index, target - taken * stride, span)) return true;
    }
    return false;
  }

  std::array<Term, 2 * (Dims::kMaxRank + 1)> terms_;
  int count_ = 0;
  int64_t least_ = 0;
  int64_t most_ = 0;
  int patience_ = 1 << 16;
};

}  // namespace

bool may_overlap(const TensorView& first, const TensorView& second) {
  if (first.data == nullptr || second.data == nullptr || first.device != second.device ||
      first.size() == 0 || second.size() == 0) {
    return false;
  }
  OverlapSearch search;
  search.add(first, 1);
  search.add(second, -1);
  return search.reaches(2 * static_cast<int64_t>(reinterpret_cast<uintptr_t>(second.data) -
                                                 reinterpret_cast<uintptr_t>(first.data)));
}

}  // namespace sluice
