#pragma once

#include <array>
#include <map>
#include <optional>

#include "gemm/cublaslt.hpp"
#include "sluice/sluice.hpp"

namespace sluice::bench {

/// cuBLASLt as a peer, with its first choice of kernel. Throws MissingLibrary without it.
class Cublas {
 public:
  enum class Kind { BF16, Fp8ByTensor, Fp8ByRow, Fp8ByBlock };

  explicit Cublas(const Stream& stream)
      : stream_(stream),
        multiplier_(stream),
        workspace_(stream.allocate(DType::U8, {lt::kWorkspaceBytes})) {}

  /// Nothing, with a word on stderr, if the library is missing.
  static std::optional<Cublas> if_present(const Stream& stream);

  /// Microseconds for so many multiply-adds, at its rate on a large GEMM in bf16 or in FP8.
  double roof_us(DType activation, double multiply_adds);

  /// Microseconds for [m, k] by [n, k] transposed, with cold weights and a bf16 output; 0 if it has
  /// no kernel. Each case is measured once.
  double gemm_us(Kind kind, int64_t m, int64_t n, int64_t k);

 private:
  double measure(Kind kind, int64_t m, int64_t n, int64_t k);

  Stream stream_;
  lt::Multiplier multiplier_;
  TensorView workspace_;
  std::map<std::pair<Kind, std::array<int64_t, 3>>, double> times_;
};

}  // namespace sluice::bench
