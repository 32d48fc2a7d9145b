#pragma once

#include "attention/schedule.hpp"
#include "plan/launches.hpp"

namespace sluice::attention {

/// The kernel that decodes a few short sequences of a latent cache, on Hopper.
class LatentDecode {
 public:
  static std::optional<LatentDecode> if_possible(const CoreSpec& spec, KernelList& kernels);

  /// In a call of so many sequences that it takes. 0 if it takes none.
  [[nodiscard]] int64_t most_keys(int sequences) const;
  [[nodiscard]] bool takes(const AttentionOperands& operands) const;
  void launch(const AttentionOperands& operands, Launches& launches) const;

 private:
  LatentDecode(const CoreSpec& spec, const Tiling& tiling, const DeviceProperties& device);

  CoreSpec spec_;
  Schedule schedule_;
  /// The blocks of a cluster, by the number of sequences, as long as all clusters run at once.
  std::vector<int> cluster_sizes_;
  KernelId kernel_{};
};

}  // namespace sluice::attention
