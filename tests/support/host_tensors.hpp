#pragma once

#include <random>
#include <vector>

#include "sluice/sluice.hpp"

namespace sluice::test {

using Values = std::vector<double>;

inline TensorView host_tensor(DType dtype, const Dims& shape) {
  return Context::host().create_stream().allocate(dtype, shape);
}

/// A host tensor whose i-th element is value(i), rounded to the type.
template <class Generator>
TensorView generate(DType dtype, const Dims& shape, Generator value) {
  TensorView tensor = host_tensor(dtype, shape);
  Values values(tensor.size());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = value(i);
  encode(dtype, values, tensor.data);
  return tensor;
}

inline TensorView filled(DType dtype, const Dims& shape, double value) {
  return generate(dtype, shape, [&](int64_t) { return value; });
}

template <class Generator>
TensorView generate_bytes(const Dims& shape, Generator byte) {
  TensorView tensor = host_tensor(DType::U8, shape);
  const int64_t count = tensor.size();
  for (int64_t i = 0; i < count; ++i) static_cast<uint8_t*>(tensor.data)[i] = byte(i);
  return tensor;
}

inline TensorView to_device(const Stream& stream, const TensorView& view) {
  TensorView copy = stream.allocate(view.dtype, view.shape);
  stream.copy_blocking(copy, view);
  return copy;
}

inline TensorView to_host(const Stream& stream, const TensorView& view) {
  TensorView copy = host_tensor(view.dtype, view.shape);
  stream.copy_blocking(copy, view);
  return copy;
}

/// A device matrix that repeats the rows of a host one.
inline TensorView repeat_rows(const Stream& stream, const TensorView& pattern, int64_t rows) {
  TensorView all = stream.allocate(pattern.dtype, {rows, pattern.shape[1]});
  int64_t done = std::min(rows, pattern.shape[0]);
  stream.copy_blocking(all.slice(0, 0, done), pattern.slice(0, 0, done));
  for (; done < rows; done *= 2) {
    const int64_t count = std::min(done, rows - done);
    stream.copy(all.slice(0, done, done + count), all.slice(0, 0, count));
  }
  return all;
}

/// The elements of a contiguous host tensor.
inline Values values_of(const TensorView& view) {
  Values values(view.size());
  decode(view.dtype, view.data, values);
  return values;
}

inline Values row_of(const MatrixView& matrix, int64_t row) {
  validate(matrix);
  Values values(matrix.k());
  decode_row(matrix, row, values);
  return values;
}

inline std::vector<uint8_t> bytes_of(const TensorView& view) {
  const auto* first = static_cast<const uint8_t*>(view.data);
  return {first, first + view.size_bytes()};
}

/// Seeded choices for property tests.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  /// From first to last, both included.
  int64_t between(int64_t first, int64_t last) {
    return first + static_cast<int64_t>(engine_() % (last - first + 1));
  }
  bool coin() { return between(0, 1) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }
  TensorView normal(DType dtype, const Dims& shape) {
    return generate(dtype, shape, [&](int64_t) { return normal_(engine_); });
  }

 private:
  std::mt19937_64 engine_;
  std::normal_distribution<double> normal_;
};

}  // namespace sluice::test
