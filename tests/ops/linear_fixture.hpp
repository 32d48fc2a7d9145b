#pragma once

#include "gemm/kernels/tiling.cuh"
#include "ops/linear/block_scaled.hpp"
#include "support/contexts.hpp"
#include "support/host_tensors.hpp"

namespace sluice::test {

/// A weight format, and a type of input that it takes.
struct Pairing {
  WeightFormat format;
  DType activation;
};
const std::vector<Pairing>& all_pairings();
std::ostream& operator<<(std::ostream& out, Pairing pairing);

/// One way to run a plan and, for some suites, what to run.
struct Path {
  std::string name;
  Device device;
  bool portable;
  Pairing pairing{};
  bool emulates_block_scaled = false;
};
/// The host's reference, the tuned kernels and the portable ones.
std::vector<Path> all_paths();
/// Each of those with each pairing, and sm_120's kernels with their emulated instruction.
std::vector<Path> all_paths_and_pairings();

/// How a GEMM is called, beside its values.
struct Call {
  std::optional<DType> output{};
  int64_t max_rows = 0;   ///< By default the input's.
  int64_t input_gap = 0;  ///< In units of 16 bytes.
  int64_t output_gap = 0;
  int64_t output_offset = 0;
  bool in_place = false;  ///< The residual is the output.
  /// Taken in place of the plan's choice, as if on a GPU of so many SMs.
  std::optional<device::Tiling> tiling{};
  int multiprocessors = 1;
  bool batch_invariant = false;
};

/// Random codes, and scales that vary by a few binades. Values are around 1.
MatrixView random_matrix(Random& random, WeightFormat format, int64_t n, int64_t k,
                         int64_t group_size = 128);

/// Small integers times 1 or 2, whose GEMMs add up exactly in any order.
MatrixView integer_matrix(Random& random, WeightFormat format, int64_t n, int64_t k,
                          bool is_input = false, int64_t group_size = 128);

/// Either of those for a weight of this spec, with its groups and act-order.
MatrixView matrix_for(Random& random, const WeightSpec& spec, bool integers = false);

/// What K must be a multiple of, for those functions.
int64_t k_multiple(WeightFormat format);

/// Every pairing and, of INT4, each size of group that has its own dequantiser, and act-order. N
/// and K are 0.
const std::vector<WeightSpec>& all_weight_kinds();

/// Gives a GEMM that has its weights a random input, of integers if asked.
void add_input(Random& random, LinearResult& product, DType activation, int64_t rows,
               bool integers = false);

/// The gate of a spec whose results are checked against this one.
inline std::optional<Gate> gate_for(Gating gating, const Gate& gate) {
  const bool applies = gating != Gating::None || gate.function == GateFunction::ReLU2;
  return applies ? std::optional(gate) : std::nullopt;
}

/// From host operands to a host output. The output starts as NaN, as do the gaps between rows of
/// the input; all around the output must stay untouched.
TensorView run_linear(const Stream& stream, bool portable, const LinearResult& product,
                      const Call& call);

/// What the host context makes of a GEMM.
TensorView reference_output(const LinearResult& product, DType output);

/// Expects every element of the output within the documented bound.
void expect_within_bound(const LinearResult& result);

/// For TEST_P, with one of the macros below.
class OnEveryPath : public WithStream, public testing::WithParamInterface<Path> {
 protected:
  void SetUp() override {
    if (GetParam().emulates_block_scaled) forced_.emplace(BlockScaledMma::Emulated);
    open(GetParam().device);
  }

  [[nodiscard]] LinearPlan make_plan(const PackedWeight& weight, int64_t max_rows,
                                     std::optional<DType> output = {}) const;

  /// As run_linear.
  [[nodiscard]] TensorView multiply(const LinearResult& product, const Call& call = {}) const;

  /// The same, and expects the output within its bound.
  void expect_right(LinearResult product, const Call& call = {}) const;

 private:
  std::optional<ForcedBlockScaledMma> forced_;
};

#define SLUICE_ON_PATHS(Suite, paths)                         \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(paths), \
                           [](const auto& info) { return info.param.name; })
#define SLUICE_ON_EVERY_PATH(Suite) SLUICE_ON_PATHS(Suite, all_paths())
#define SLUICE_ON_EVERY_PAIRING(Suite) SLUICE_ON_PATHS(Suite, all_paths_and_pairings())

}  // namespace sluice::test
