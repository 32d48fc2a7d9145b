#pragma once

#include "plan/launches.hpp"
#include "sluice/formats/matrix.hpp"

namespace sluice {

/// Writes the values of matrices of one format as bf16, f16 or f32, with the bits of dequantize().
class Dequantizer {
 public:
  static void check(WeightFormat format, DType output);

  Dequantizer(WeightFormat format, DType output, KernelList& kernels);

  /// `source` is as stored_matrix() wants it. Row i of the output is its row i or, with `ids`, its
  /// row ids[i], or zeros if there is none.
  void launch(Launches& launches, const MatrixView& source, const TensorView& output,
              const TensorView& ids = {}) const;

 private:
  KernelId kernel_;
};

}  // namespace sluice
