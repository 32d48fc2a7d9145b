#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "support/host_tensors.hpp"

// Matrices in every stored form, built apart from the library's readers.

namespace sluice::test {

inline const std::vector kAllFormats = weight_formats();
inline constexpr std::array kInt4Layouts = {Int4Layout::CompressedTensors, Int4Layout::AWQ,
                                            Int4Layout::GPTQ, Int4Layout::GPTQv2};

/// For a test's name.
std::string identifier(WeightFormat format);

/// A number for each row and column, or each row and group.
using Table = std::function<double(int64_t, int64_t)>;

/// With f16 scales, and with no zeros if `zero` is empty.
MatrixView int4_matrix(Int4Layout layout, int64_t n, int64_t k, int64_t group_size,
                       const Table& code, const Table& zero, const Table& scale);

/// Row-major one-byte scales in the 128x4 layout.
TensorView swizzle(const TensorView& scales, uint8_t padding);

/// A matrix's elements, stored column by column.
TensorView by_columns(const TensorView& matrix);

/// Random bits in a random one of the format's forms. N and K are rounded up as that needs.
MatrixView random_stored(Random& random, WeightFormat format, int64_t n, int64_t k);

/// A copy of a host view on the stream's device, with the same strides, `shift` bytes off
/// alignment.
TensorView place(const Stream& stream, const TensorView& view, int shift = 0);

/// The same for every part.
MatrixView place(const Stream& stream, MatrixView matrix, int shift = 0);

/// Whether two lists hold the same numbers, zeros' signs included, with any NaN equal to another.
testing::AssertionResult same_values(const Values& actual, const Values& expected);

}  // namespace sluice::test
