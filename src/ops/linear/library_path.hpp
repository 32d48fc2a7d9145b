#pragma once

#include <map>

#include "gemm/cublaslt.hpp"
#include "plan/launches.hpp"
#include "sluice/ops/linear.hpp"

namespace sluice {

/// The GEMMs of a plan that go to cuBLASLt: those of more than `above` rows that it can do.
class LibraryPath {
 public:
  struct Workspace {
    void* library = nullptr;
    // Block scales, as cuBLASLt lays them out.
    float* input_scales = nullptr;
    float* weight_scales = nullptr;
  };

  LibraryPath(const LinearSpec& spec, int64_t above, KernelList& kernels);
  /// Chooses and loads cuBLASLt's kernels.
  void prepare(const Stream& stream);

  /// Whether some call with so many rows would go to cuBLASLt.
  [[nodiscard]] bool serves(int64_t rows) const;
  /// On Hopper, our own kernel is faster where FP8 rows have a scale each, and outputs 16 bits.
  [[nodiscard]] bool leaves_row_scales() const { return leaves_row_scales_; }
  Workspace workspace(Carver& carver, int64_t rows) const;

  /// False, with the output untouched, if our own kernel must do it.
  bool launch(Launches& launches, const TensorView& input, const LinearOperands& operands,
              const Workspace& workspace) const;

 private:
  /// Gives the GEMM its scales. False if cuBLASLt cannot take them.
  bool add_scales(lt::Gemm& call, const LinearOperands& operands, const Workspace& workspace) const;

  LinearSpec spec_;
  int64_t above_;
  bool leaves_row_scales_;
  std::optional<KernelId> arrange_;  ///< For blockwise FP8.
  std::optional<lt::Multiplier> multiplier_;
  /// By the mode of the input's scales, and by whether there is a bias.
  std::map<std::pair<lt::ScaleMode, bool>, lt::AlgorithmTable> tables_;
};

}  // namespace sluice
