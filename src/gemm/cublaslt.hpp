#pragma once

#include <optional>
#include <vector>

#include "gemm/cublaslt_api.hpp"
#include "runtime/cuda/stream.hpp"

namespace sluice::lt {

constexpr int64_t kWorkspaceBytes = 32 << 20;  // What NVIDIA recommends for Hopper.

/// A batch of row-major matrices. Strides count elements.
struct Matrix {
  const void* data = nullptr;
  DType dtype = DType::BF16;
  int64_t stride = 0;
  int64_t batch_stride = 0;
  bool transposed = false;
  /// For FP8.
  const float* scales = nullptr;
  ScaleMode scale_mode = ScaleMode::Scalar;
};

/// output[m, n] = alpha * left[m, k] right[k, n] + bias + beta * residual.
struct Gemm {
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Matrix left{};
  Matrix right{};
  Matrix residual{};  ///< With no data there is none.
  Matrix output{};
  const void* bias = nullptr;  ///< Of the output's type.
  float alpha = 1;
  float beta = 1;

  /// The power of two, up to 16 bytes, that divides every address and stride.
  [[nodiscard]] int alignment() const;
};

/// cuBLASLt is column-major, so it sees the transposed GEMM: its A is our right.
struct Descriptors {
  explicit Descriptors(const Gemm& gemm);

  Layout a, b, d, c;
  Operation operation;
};

/// cuBLASLt on the context of a stream.
class Multiplier {
 public:
  explicit Multiplier(const Stream& stream);

  /// An address for a GEMM that is only described.
  [[nodiscard]] const float* placeholder() const { return static_cast<float*>(placeholder_.data); }

  /// What cuBLASLt expects to be fastest, if it has anything.
  [[nodiscard]] std::optional<Algorithm> choose(const Gemm& gemm) const;

  /// Has the algorithm's kernels loaded, by a small run on memory and a stream of its own.
  void warm(const Gemm& gemm, const Algorithm& algorithm) const;

  /// With the context current. False, with nothing enqueued, if the algorithm does not serve this
  /// GEMM.
  bool launch(CUstream stream, void* workspace, const Gemm& gemm, const Descriptors& it,
              const Algorithm& algorithm) const;

 private:
  Stream stream_;
  void* handle_;
  TensorView placeholder_;
};

/// Warmed algorithms for every row count of GEMMs that are otherwise alike.
class AlgorithmTable {
 public:
  AlgorithmTable() = default;
  /// For more than `above` rows, up to those of `largest`.
  AlgorithmTable(const Multiplier& multiplier, const Gemm& largest, int64_t above);

  /// Null if cuBLASLt has none.
  [[nodiscard]] const Algorithm* find(int64_t rows) const;

 private:
  struct Entry {
    int64_t most_rows;
    std::optional<Algorithm> algorithm;
  };
  std::vector<Entry> entries_;
};

}  // namespace sluice::lt
