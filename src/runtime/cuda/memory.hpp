#pragma once

#include <map>
#include <mutex>

#include "runtime/cuda/pool.hpp"
#include "runtime/cuda/stream.hpp"

namespace sluice::cuda {

/// Pooled device memory. It is freed in the order of its own stream if no other has used it.
class Allocation final : public Owner {
 public:
  Allocation(std::shared_ptr<StreamState> home, std::shared_ptr<PoolState> pool, int64_t bytes);
  ~Allocation() override;

  [[nodiscard]] void* data() const { return reinterpret_cast<void*>(address_); }
  bool orders_release_after(detail::StreamBackend& stream) override;

 private:
  /// False if the device has too little.
  bool take_from_pool(int64_t bytes);
  void release() noexcept;

  std::shared_ptr<StreamState> home_;
  std::shared_ptr<PoolState> pool_;
  CUdeviceptr address_ = 0;
  /// Until then the memory may belong to earlier work on the home stream.
  std::unique_ptr<EventState> ready_;
  StreamSet guests_;
};

class PinnedAllocation final : public detail::PinnedOwner {
 public:
  PinnedAllocation(ContextState& context, int64_t bytes);
  ~PinnedAllocation() override;

  [[nodiscard]] void* data() const { return memory_->get(); }
  void note_use(CUstream stream, std::shared_ptr<EventState> end);
  void wait_until_idle() override;

 private:
  using HostMemory = Unique<void*, &Driver::cuMemFreeHost>;

  ContextState& context_;
  std::shared_ptr<HostMemory> memory_;
  std::mutex mutex_;
  std::map<CUstream, std::shared_ptr<EventState>> last_uses_;
};

}  // namespace sluice::cuda
