#pragma once

#include "ops/grouped/bank_gemm.hpp"

namespace sluice {

/// What IndexedPlan and VariablePlan share: kernels for several loads, or the host's reference.
class GroupedRunner {
 public:
  /// From the lightest load to the heaviest.
  using Specs = std::vector<BankGemmSpec>;

  GroupedRunner(const Stream& stream, const Specs& specs, Status status);
  static void precompile(const Specs& specs, const DeviceProperties& device);

  /// Enqueues checked operands. `arrays` holds what the routes point to; they get their status
  /// here.
  void run(const Stream& stream, device::Routes routes, const RowGroups& arrays,
           const GroupedOperands& operands, const GroupedOperands* partner = nullptr) const;

  [[nodiscard]] const Stream& stream() const { return stream_; }
  [[nodiscard]] const Status& status() const { return status_; }

 private:
  Stream stream_;
  Status status_;
  Gate gate_;
  std::vector<BankGemm> products_;
};

/// Group heights up to `most`, for each of which it is worth choosing a kernel.
std::vector<int64_t> height_ranges(int64_t most);

}  // namespace sluice
