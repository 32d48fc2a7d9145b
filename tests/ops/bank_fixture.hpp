#pragma once

#include <functional>

#include "ops/linear_fixture.hpp"

namespace sluice::test {

using Ints = std::vector<int32_t>;

constexpr Pairing kNvfp4{WeightFormat::NVFP4, DType::BF16};

/// A bank's matrices and terms, on the host.
struct TestBank {
  std::vector<MatrixView> matrices;
  DType activation = DType::BF16;
  Gating gating = Gating::None;
  TensorView alphas{};
  TensorView bias{};
  Gate gate{};

  [[nodiscard]] PackedBank pack(const Stream& stream) const {
    return pack_bank(stream, matrices, {activation, gating});
  }
  /// A linear GEMM with one of the matrices, and no rows yet.
  [[nodiscard]] LinearResult product(int64_t matrix) const;
};

/// With alphas that keep outputs near 1, and a bias.
TestBank random_bank(Random& random, Pairing pairing, int64_t matrices, int64_t n, int64_t k,
                     Gating gating = Gating::None);

/// The same for weights of this spec.
TestBank random_bank(Random& random, const WeightSpec& spec, int64_t matrices);

/// Copies of these rows of a host matrix, in this order.
TensorView take_rows(const TensorView& matrix, const Ints& rows);

/// The same for whichever input a GEMM has. Its scales are not swizzled.
void take_input_rows(LinearResult& product, const LinearResult& source, const Ints& rows);

/// Leaves a view that is not set as it is.
TensorView optional_to_device(const Stream& stream, const TensorView& view);

/// With a gap of NaN after each row, which starts on a 16-byte boundary.
TensorView padded_to_device(const Stream& stream, const TensorView& matrix);

/// Device operands for the input of `source`. The output has so many rows, and every byte is 0xFF.
GroupedOperands grouped_operands(const Stream& stream, const TestBank& bank,
                                 const LinearResult& source, int64_t rows);

/// Rows of the output from `first_row` on, which one matrix makes from these rows of the input.
struct ExpectedGroup {
  int32_t matrix;
  int32_t first_row;
  Ints sources;
};

/// Expects these groups within the bound of a linear GEMM, and all other rows untouched.
void expect_groups(const Stream& stream, const TestBank& bank, const LinearResult& source,
                   const TensorView& output, const std::vector<ExpectedGroup>& groups,
                   void (*expect_right)(const LinearResult&) = expect_within_bound);

Ints count_from(int32_t first, int32_t count);

}  // namespace sluice::test
