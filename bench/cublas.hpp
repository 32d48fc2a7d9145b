#pragma once

#include <memory>

#include "sluice/sluice.hpp"

namespace sluice::bench {

/// cuBLAS as a peer, loaded on first use. Throws MissingLibrary without it.
class Cublas {
 public:
  explicit Cublas(const Stream& stream);

  /// Microseconds for a bf16 product of [m, k] by [n, k] transposed, with cold weights.
  double product_us(int64_t m, int64_t n, int64_t k);

 private:
  Stream stream_;
  TensorView workspace_;
  TensorView weights_;
  std::shared_ptr<void> handle_;
};

}  // namespace sluice::bench
