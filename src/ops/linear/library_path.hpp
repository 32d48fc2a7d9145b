#pragma once

#include <map>

#include "gemm/cublaslt.hpp"
#include "jit/builtin.hpp"
#include "sluice/ops/linear.hpp"

namespace sluice {

/// The products of a plan that go to cuBLASLt: those of more than `above` rows that it can do.
class LibraryPath {
 public:
  /// Only blockwise FP8 needs one.
  static std::vector<BuiltinKernel> kernels(const WeightSpec& spec);

  LibraryPath(const Stream& stream, const LinearSpec& spec, int64_t above);

  /// Whether some call with so many rows would go to cuBLASLt.
  [[nodiscard]] bool serves(int64_t rows) const;

  /// False, with the output untouched, if our own kernel must do it.
  bool launch(cuda::Submission& submission, const LinearOperands& operands) const;

 private:
  /// Gives the product its scales. False if cuBLASLt cannot take them.
  bool add_scales(lt::Gemm& product, const LinearOperands& operands) const;
  void arrange_block_scales(cuda::Submission& submission, const LinearOperands& operands) const;

  lt::Multiplier multiplier_;
  int64_t above_;
  /// By the mode of the input's scales, and by whether there is a bias.
  std::map<std::pair<lt::ScaleMode, bool>, lt::AlgorithmTable> tables_;
  // For blockwise FP8.
  CUfunction arrange_ = nullptr;
  TensorView input_scales_;
  TensorView weight_scales_;
};

}  // namespace sluice
