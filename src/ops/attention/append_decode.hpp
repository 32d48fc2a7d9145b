#pragma once

#include "attention/schedule.hpp"
#include "ops/attention/kernels/arguments.cuh"
#include "plan/launches.hpp"
#include "sluice/ops/cache.hpp"

namespace sluice::attention {

/// The kernel that appends and decodes in one launch, for short sequences on Hopper.
class AppendDecode {
 public:
  static std::optional<AppendDecode> if_possible(const AttentionSpec& spec,
                                                 const CacheWriteSpec& write, KernelList& kernels);

  /// That a query may see, in a call that it takes. Rows are its sequences or tokens.
  [[nodiscard]] int64_t most_keys(int rows) const;
  [[nodiscard]] bool takes(const AttentionOperands& operands) const;
  void launch(const AttentionOperands& operands, const device::cache::WriteArguments& write,
              Launches& launches) const;

 private:
  AppendDecode(const AttentionSpec& spec, const Tiling& tiling, int sms);

  [[nodiscard]] int packs() const {
    return static_cast<int>(spec_.kv_heads) * schedule_.packs_per_group;
  }
  /// That can share one sequence's keys, as a cluster.
  [[nodiscard]] int most_blocks(int rows) const;
  /// The most that the host can tell.
  [[nodiscard]] int64_t keys_seen(const device::attention::Batch& batch) const;

  CoreSpec spec_;
  Schedule schedule_;
  int sms_;
  KernelId kernel_{};
};

}  // namespace sluice::attention
