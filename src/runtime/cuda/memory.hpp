#pragma once

#include <map>
#include <mutex>

#include "runtime/cuda/stream.hpp"

namespace sluice::cuda {

class PoolState final : public detail::PoolBackend {
 public:
  explicit PoolState(ContextState& context);

  [[nodiscard]] CUmemoryPool raw() const { return pool_.get(); }

  void set_release_threshold(int64_t bytes) override;
  void trim(int64_t keep_bytes) override;
  PoolStatistics statistics() override;

 private:
  ContextState& context_;
  Unique<CUmemoryPool, &Driver::cuMemPoolDestroy> pool_;
};

struct Recording;

/// Pooled device memory. It is freed in the order of its own stream if no other has used it.
class Allocation final : public Owner {
 public:
  Allocation(std::shared_ptr<StreamState> home, std::shared_ptr<PoolState> pool, int64_t bytes,
             detail::Contents contents);
  ~Allocation() override;

  [[nodiscard]] void* data() const { return reinterpret_cast<void*>(address_); }
  bool orders_release_after(detail::StreamBackend& stream) override;
  /// Before it is shared: other streams' first use then waits for the home stream's work so far.
  void mark_ready();
  /// The streams that it was made or used on, by graphs too.
  std::vector<std::shared_ptr<StreamState>> users();

 private:
  /// False if the device has too little.
  bool take_from_pool(int64_t bytes, detail::Contents contents);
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
  /// For a graph of another library's, whose launches pass us by. The graph holds the event.
  void note_replays(CUstream stream, const std::shared_ptr<EventState>& end);
  std::vector<void*> wait_until_idle() override;
  detail::FaultBoard& faults() override { return context_.faults(); }

 private:
  using HostMemory = Unique<void*, &Driver::cuMemFreeHost>;

  ContextState& context_;
  std::shared_ptr<HostMemory> memory_;
  std::mutex mutex_;
  std::map<CUstream, std::shared_ptr<EventState>> last_uses_;
  std::vector<std::pair<CUstream, std::weak_ptr<EventState>>> replays_;
};

/// What Stream::lend gives.
struct LentMemory final : Owner {
  std::shared_ptr<Owner> owner;
  std::shared_ptr<StreamState> lender;
  Reuse reuse = Reuse::AfterRelease;
  /// The capture that the lender was in, if any.
  std::optional<std::weak_ptr<Recording>> capture;
};

}  // namespace sluice::cuda
