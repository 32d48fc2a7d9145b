#include "sluice/core/buffer.hpp"

#include <array>

#include "support/expect_error.hpp"

namespace sluice::test {
namespace {

struct Pair {
  int32_t first;
  int32_t second;
};

static_assert(kDTypeOf<long long> == DType::I64 && kDTypeOf<uint16_t> == DType::U16);
static_assert(kDTypeOf<BFloat16> == DType::BF16 && !kDTypeOf<Pair>);

TEST(Buffer, TakesOnlyContiguousViewsOfItsType) {
  std::array<float, 6> memory{};
  const TensorView matrix = host_view(memory).reshape({2, 3});
  EXPECT_EQ(Buffer<float>(matrix).size(), 6);
  EXPECT_THAT([&] { Buffer<int>{matrix}; }, refuses("expected i32, got f32[2, 3]"));
  EXPECT_THAT([&] { Buffer<float>(matrix.slice(1, 0, 2)); }, refuses("contiguous"));
  EXPECT_THAT([] { Buffer<uint8_t>(TensorView{}); }, refuses("nothing"));
}

TEST(Buffer, SlicesCountElementsOfAnyType) {
  std::array<Pair, 4> memory{};
  const Buffer<Pair> pairs(host_view(memory));
  EXPECT_EQ(pairs.view().shape, (Dims{4, 8}));
  EXPECT_EQ(pairs.slice(1, 3).data(), &memory[1]);
  EXPECT_EQ(pairs.slice(1, 3).size(), 2);
  EXPECT_THAT([&] { (void)pairs.slice(2, 5); }, refuses("[2, 5)"));
}

TEST(Buffer, ReinterpretNeedsWholeAlignedElements) {
  alignas(8) std::array<uint8_t, 20> memory{};
  const Buffer<uint8_t> bytes(host_view(memory));
  EXPECT_EQ(bytes.slice(4, 20).reinterpret<Pair>().size(), 2);
  EXPECT_THAT([&] { (void)bytes.reinterpret<Pair>(); }, refuses("multiple of 8"));
  EXPECT_THAT([&] { (void)bytes.slice(2, 10).reinterpret<Pair>(); }, refuses("aligned to 4"));
}

}  // namespace
}  // namespace sluice::test
