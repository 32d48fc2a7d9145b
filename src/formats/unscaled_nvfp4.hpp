#pragma once

#include "sluice/formats/matrix.hpp"

// NVFP4 with a global scale of 1, for experts, whose global scale transformers drops. The block
// scales of usual weights are then E4M3's subnormals, which are coarse. Choosing each by its error
// makes up for that, down to weights of a certain size.

namespace sluice {

/// Gathers, band by band, whether a plain matrix loses no accuracy without a global scale.
class UnscaledNvfp4Fit {
 public:
  /// Throws InvalidArgument on a NaN or infinity.
  void add(const MatrixView& band);
  [[nodiscard]] bool fits() const;

 private:
  float largest_ = 0;
  double squares_ = 0;
  int64_t count_ = 0;
};

/// As quantize(), for a band of a matrix that fits.
MatrixView quantize_unscaled_nvfp4(const MatrixView& plain);

}  // namespace sluice
