#pragma once

#include "support/contexts.hpp"
#include "support/host_tensors.hpp"

namespace sluice::test {

/// A copy on the stream's device with the same strides, gaps included. Unset stays unset.
TensorView with_strides_on_device(const Stream& stream, const TensorView& view);
TensorView with_strides_on_host(const Stream& stream, const TensorView& view);

/// i32 on the host.
TensorView integers(const std::vector<int64_t>& values);

/// The same memory with two axes exchanged.
TensorView transposed(TensorView view, int first, int second);

/// Spoils contiguous i32 on the device. A slow kernel and then the one just before `enqueue`'s
/// restore it, so that whatever reads it before its PDL wait is misled.
void run_after_late_write(const Stream& stream, const TensorView& indices,
                          const std::function<void()>& enqueue);

/// For a failure's message.
std::string text_of(const AttentionSpec& spec);

struct Lengths {
  int64_t queries;
  int64_t keys;
};

/// Operands on the host. Memory that no query may see holds NaN, and so does the output.
struct AttentionCase {
  /// The spec's maxima are filled in. Pages are shuffled, and those not needed are -1 in the table.
  /// Trees are random, with 64 drafts.
  AttentionCase(const AttentionSpec& shape, const std::vector<Lengths>& lengths, uint64_t seed = 1);

  [[nodiscard]] AttentionOperands on(const Stream& stream) const;

  AttentionSpec spec;
  AttentionOperands operands;
};

enum class AttentionPath : uint8_t { Host, Gpu, GpuPortable };

class AttentionTest : public WithStream, public testing::WithParamInterface<AttentionPath> {
 public:
  static void expect_within_bound(const AttentionCase& given);

 protected:
  [[nodiscard]] AttentionPlan plan_for(AttentionSpec spec) const;

  /// Executes a new plan, and leaves its results in the case. Returns its faults.
  std::vector<Fault> run(AttentionCase& given) const;
  void fetch_results(AttentionCase& given, const AttentionOperands& on_device) const;

  /// Runs it, and expects no fault and a result within the bound.
  void expect_right(AttentionCase given) const;

 private:
  void SetUp() override {
    open(GetParam() == AttentionPath::Host ? Device::host() : Device::cuda(0));
  }
};

inline std::string path_name(const testing::TestParamInfo<AttentionPath>& info) {
  return std::array{"Host", "Gpu", "GpuPortable"}[static_cast<int>(info.param)];
}

#define SLUICE_ON_EVERY_ATTENTION_PATH(Suite)                                               \
  INSTANTIATE_TEST_SUITE_P(                                                                 \
      , Suite,                                                                              \
      testing::Values(AttentionPath::Host, AttentionPath::Gpu, AttentionPath::GpuPortable), \
      path_name)

}  // namespace sluice::test
