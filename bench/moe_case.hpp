#pragma once

#include <vector>

#include "sluice/sluice.hpp"

namespace sluice::bench {

struct MoeShape {
  int64_t experts;
  int64_t hidden;
  int64_t inner;
  int64_t top_k;
};

/// Random layers of one shape, enough to leave L2 cold. W4A8 ones are given rows in e4m3, as a norm
/// writes them, and a scale for the gate.
class MoeLayers {
 public:
  MoeLayers(const Stream& stream, WeightFormat format, DType activation, const MoeShape& shape);

  [[nodiscard]] MoeSpec spec(int64_t max_tokens) const;
  [[nodiscard]] int64_t expert_bytes() const;

  /// Calls to rotate through, which share their input and output. Each token's experts are drawn
  /// evenly, and all calls use as many.
  struct Calls {
    std::vector<MoeOperands> operands;
    int64_t live_experts;
  };
  [[nodiscard]] Calls calls(int64_t tokens) const;

  /// The norm of the error in a call's first and last tokens, over that of the reference.
  [[nodiscard]] double relative_error(const MoeOperands& done) const;

 private:
  /// Experts cycle through a few matrices, which is all that the reference needs to hold.
  struct Banks {
    Banks(const Stream& stream, WeightFormat format, int64_t experts, int64_t n, int64_t k,
          const PackOptions& options, int copies);

    std::vector<MatrixView> distinct;
    std::vector<PackedBank> copies;
    std::optional<PackedBank> on_host;
    TensorView alphas;  ///< They keep values near 1, as in a trained model.
  };

  Stream stream_;
  MoeShape shape_;
  Banks gate_up_;
  Banks down_;
};

}  // namespace sluice::bench
