#include "support/stored_matrices.hpp"

#include <cmath>
#include <cstring>

#include "formats/matrix_parts.hpp"

namespace sluice::test {
namespace {

/// Nibbles for `count` by `others` places, packed along the first and, if `flipped`, stored with
/// the axes exchanged.
TensorView pack_words(int64_t count, int64_t others, bool flipped, bool awq_order,
                      const Table& nibble) {
  constexpr std::array kAwqOrder = {0, 2, 4, 6, 1, 3, 5, 7};
  const int64_t words = ceil_div(count, 8);
  TensorView packed = host_tensor(DType::I32, flipped ? Dims{others, words} : Dims{words, others});
  for (int64_t word = 0; word < words; ++word) {
    for (int64_t other = 0; other < others; ++other) {
      uint32_t bits = 0;
      for (int i = 0; i < 8; ++i) {
        const int64_t index = word * 8 + (awq_order ? kAwqOrder[i] : i);
        if (index < count) bits |= (static_cast<uint32_t>(nibble(index, other)) % 16) << 4 * i;
      }
      static_cast<uint32_t*>(packed.data)[flipped ? other * words + word : word * others + other] =
          bits;
    }
  }
  return packed;
}

TensorView random_bits(Random& random, DType dtype, const Dims& shape) {
  return generate_bytes({byte_size(dtype, element_count(shape))},
                        [&](int64_t) { return random.between(0, 255); })
      .reinterpret(dtype, shape);
}

MatrixView random_int4(Random& random, int64_t n, int64_t k) {
  const Int4Layout layout = kInt4Layouts[random.between(0, 3)];
  const int64_t group_size = random.pick<int64_t>({4, 32, 128, 5000});
  const Table nibble = [&](int64_t, int64_t) { return random.between(0, 15); };
  MatrixView matrix = int4_matrix(layout, layout == Int4Layout::AWQ ? round_up(n, 8) : n,
                                  layout == Int4Layout::AWQ ? k : round_up(k, 8), group_size,
                                  nibble, random.coin() ? nibble : Table(),
                                  [&](int64_t, int64_t) { return random.between(-99, 99) / 7.; });
  if (random.coin()) return matrix;
  matrix.group_index = host_tensor(DType::I32, {matrix.k()});
  for (int32_t& group : std::span(static_cast<int32_t*>(matrix.group_index.data), matrix.k())) {
    group = random.between(0, (matrix.k() - 1) / group_size);
  }
  return matrix;
}

}  // namespace

std::string identifier(WeightFormat format) {
  std::string text(name(format));
  std::ranges::replace(text, '-', '_');
  return text;
}

MatrixView int4_matrix(Int4Layout layout, int64_t n, int64_t k, int64_t group_size,
                       const Table& code, const Table& zero, const Table& scale) {
  const bool by_rows = layout == Int4Layout::CompressedTensors;
  const bool is_awq = layout == Int4Layout::AWQ;
  const int64_t groups = ceil_div(k, group_size);
  const Table code_by_k = [&](int64_t column, int64_t row) { return code(row, column); };
  MatrixView matrix{
      .format = WeightFormat::INT4,
      .codes =
          is_awq ? pack_words(n, k, true, true, code) : pack_words(k, n, by_rows, false, code_by_k),
      .scales = generate(
          DType::F16, by_rows ? Dims{n, groups} : Dims{groups, n},
          [&](int64_t i) { return by_rows ? scale(i / groups, i % groups) : scale(i % n, i / n); }),
      .group_size = group_size,
      .int4_layout = layout};
  if (!zero) return matrix;
  matrix.zeros = pack_words(n, groups, !by_rows, is_awq, zero);
  if (layout == Int4Layout::GPTQ) {
    // From the whole word, as GPTQModel does, so that a zero of 0 borrows from its neighbour.
    auto* words = static_cast<uint32_t*>(matrix.zeros.data);
    for (uint32_t& word : std::span(words, matrix.zeros.size())) word -= 0x11111111;
  }
  return matrix;
}

TensorView swizzle(const TensorView& scales, uint8_t padding) {
  const int64_t across = ceil_div(scales.shape[1], 4);
  return generate_bytes({round_up(scales.shape[0], 128), across * 4}, [&](int64_t i) {
    const int64_t row = i / 512 / across * 128 + i % 16 / 4 * 32 + i % 512 / 16;
    const int64_t column = i / 512 % across * 4 + i % 4;
    const bool exists = row < scales.shape[0] && column < scales.shape[1];
    return exists ? static_cast<const uint8_t*>(scales.data)[row * scales.shape[1] + column]
                  : padding;
  });
}

TensorView by_columns(const TensorView& matrix) {
  TensorView result = host_tensor(matrix.dtype, matrix.shape);
  result.strides = {1, matrix.shape[0]};
  const int64_t bytes = byte_size(matrix.dtype, 1);
  for (int64_t i = 0; i < matrix.size(); ++i) {
    const int64_t to = i / matrix.shape[1] + i % matrix.shape[1] * matrix.shape[0];
    std::memcpy(static_cast<uint8_t*>(result.data) + to * bytes,
                static_cast<const uint8_t*>(matrix.data) + i * bytes, bytes);
  }
  return result;
}

MatrixView random_stored(Random& random, WeightFormat format, int64_t n, int64_t k) {
  if (format == WeightFormat::INT4) return random_int4(random, n, k);
  if (is_microscaled(format)) k = round_up(k, scale_block(format));
  MatrixView matrix{format, random_bits(random, code_dtype(format), {n, k})};
  const DType dtype = random.pick({DType::F32, DType::BF16, DType::F16});
  if (is_microscaled(format)) {
    matrix.scales = random_bits(random, scale_dtype(format), {n, k / scale_block(format)});
    if (random.coin()) {
      matrix.scales = swizzle(matrix.scales, 0xFF);
      matrix.scale_layout = ScaleLayout::Swizzled;
    }
  } else if (format == WeightFormat::FP8) {
    matrix.scales = random.normal(dtype, random.pick({Dims{}, Dims{1}, Dims{n}, Dims{n, 1}}));
  } else if (format == WeightFormat::FP8Block) {
    const Dims shape{random.coin() ? n : ceil_div(n, 128), ceil_div(k, 128)};
    matrix.scales = random_bits(random, random.coin() ? dtype : DType::E8M0, shape);
    if (random.coin()) matrix.scales = by_columns(matrix.scales);
  }
  if (random.coin()) {
    matrix.global_scale = random.normal(DType::F32, {1});
    matrix.global_scale_rule = random.pick({GlobalScaleRule::Multiply, GlobalScaleRule::Divide});
  }
  return matrix;
}

TensorView place(const Stream& stream, const TensorView& view, int shift) {
  int64_t elements = 1;
  for (int axis = 0; axis < view.rank(); ++axis) {
    elements += (view.shape[axis] - 1) * view.strides[axis];
  }
  const int64_t bytes = byte_size(view.dtype, elements);
  const TensorView memory =
      stream.allocate(DType::U8, {shift + bytes}).slice(0, shift, shift + bytes);
  stream.copy_blocking(memory, TensorView::contiguous(view.data, DType::U8, {bytes}));
  return {memory.data, view.dtype, view.shape, view.strides, memory.device, memory.owner};
}

MatrixView place(const Stream& stream, MatrixView matrix, int shift) {
  for_each_part(matrix, [&](const char*, TensorView& part) { part = place(stream, part, shift); });
  return matrix;
}

testing::AssertionResult same_values(const Values& actual, const Values& expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  for (size_t i = 0; i < actual.size(); ++i) {
    const double a = actual[i];
    const double b = expected[i];
    if (std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b)) continue;
    return testing::AssertionFailure() << "value " << i << " is " << a << ", not " << b;
  }
  return testing::AssertionSuccess();
}

}  // namespace sluice::test
