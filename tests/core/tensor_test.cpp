#include "sluice/core/tensor.hpp"

#include <array>

#include "support/expect_error.hpp"

namespace sluice::test {
namespace {

TEST(Tensor, SliceKeepsStridesAndMovesThePointer) {
  std::array<float, 24> memory{};
  const auto part = TensorView::contiguous(memory.data(), DType::F32, {4, 6}).slice(1, 2, 5);
  EXPECT_EQ(part.data, &memory[2]);
  EXPECT_EQ(part.shape, (Dims{4, 3}));
  EXPECT_EQ(part.strides, (Dims{6, 1}));
  EXPECT_FALSE(part.is_contiguous());
  EXPECT_THAT([&] { (void)part.slice(0, 3, 5); }, refuses("[3, 5)"));
  EXPECT_THAT([&] { (void)part.reshape({12}); }, refuses("contiguous"));
}

TEST(Tensor, Fp4CountsElementsAndSlicesOnBytes) {
  std::array<uint8_t, 8> memory{};
  const auto codes = TensorView::contiguous(memory.data(), DType::E2M1, {2, 8});
  EXPECT_EQ(codes.size_bytes(), 8);
  EXPECT_EQ(codes.slice(0, 1, 2).data, &memory[4]);
  EXPECT_THAT([&] { (void)codes.slice(1, 1, 3); }, refuses("whole byte"));
}

TEST(Tensor, ReinterpretChecksSizeAndAlignment) {
  alignas(4) std::array<uint8_t, 12> memory{};
  const auto bytes = TensorView::contiguous(memory.data(), DType::U8, {12});
  EXPECT_EQ(bytes.reinterpret(DType::F32, {3}).size(), 3);
  EXPECT_THAT([&] { (void)bytes.reinterpret(DType::F32, {4}); }, refuses("12 bytes"));
  EXPECT_THAT([&] { (void)bytes.slice(0, 1, 5).reinterpret(DType::F32, {1}); }, refuses("aligned"));
}

TEST(Tensor, ImpossibleShapesAreRefused) {
  EXPECT_THAT([] { element_count({1LL << 40, 1LL << 40}); }, refuses("overflows"));
  EXPECT_THAT([] { element_count({2, -1}); }, refuses("negative"));
  EXPECT_THAT([] { Dims({1, 1, 1, 1, 1, 1, 1}); }, refuses("at most 6"));
}

}  // namespace
}  // namespace sluice::test
