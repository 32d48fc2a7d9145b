#include <gtest/gtest.h>

#include <set>

#include "runtime/operands.hpp"
#include "support/host_tensors.hpp"

namespace sluice::test {
namespace {

void collect_bytes(const TensorView& view, int axis, int64_t offset, std::set<const char*>& bytes) {
  if (axis == view.rank()) {
    const int64_t width = byte_size(view.dtype, 1);
    for (int i = 0; i < width; ++i)
      bytes.insert(static_cast<char*>(view.data) + offset * width + i);
    return;
  }
  for (int64_t i = 0; i < view.shape[axis]; ++i) {
    collect_bytes(view, axis + 1, offset + i * view.strides[axis], bytes);
  }
}

TEST(Overlap, AgreesWithListingEveryByte) {
  Random random(1);
  std::vector<char> memory(1 << 12);
  int apart = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::array<TensorView, 2> views;
    std::array<std::set<const char*>, 2> bytes;
    for (int side = 0; side < 2; ++side) {
      std::vector<int64_t> shape(random.between(0, 3));
      std::vector<int64_t> strides(shape.size());
      for (int64_t& extent : shape) extent = random.between(1, 4);
      for (int64_t& stride : strides) stride = random.pick({-8, -1, 0, 1, 2, 3, 8, 8, 24});
      views[side] = {memory.data() + 2048 + random.between(0, 24),
                     random.pick({DType::U8, DType::BF16, DType::F32}), Dims(shape), Dims(strides)};
      collect_bytes(views[side], 0, 0, bytes[side]);
    }
    const bool shares =
        std::ranges::any_of(bytes[0], [&](const char* byte) { return bytes[1].contains(byte); });
    ASSERT_EQ(may_overlap(views[0], views[1]), shares) << "trial " << trial;
    apart += shares ? 0 : 1;
  }
  EXPECT_GT(apart, 1000);
  EXPECT_LT(apart, 2700);
}

TEST(Overlap, HalvesOfAHugePoolAreApartAlongEveryAxis) {
  auto* const somewhere = reinterpret_cast<void*>(uintptr_t{1} << 40);
  const TensorView pool = TensorView::contiguous(somewhere, DType::E2M1, {1 << 20, 8, 16, 256});
  for (int axis = 0; axis < 4; ++axis) {
    const int64_t half = pool.shape[axis] / 2;
    const TensorView second = pool.slice(axis, half, 2 * half);
    EXPECT_FALSE(may_overlap(pool.slice(axis, 0, half), second));
    EXPECT_TRUE(may_overlap(pool.slice(axis, 0, half + 1), second));
  }
}

}  // namespace
}  // namespace sluice::test
