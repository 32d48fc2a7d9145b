#pragma once

#include <map>
#include <mutex>

#include "runtime/backend.hpp"
#include "runtime/cuda/releases.hpp"
#include "runtime/cuda/scopes.hpp"

namespace sluice::cuda {

/// A device's primary context. Never destroyed: at exit the driver may be gone before we are.
class ContextState final : public detail::ContextBackend {
 public:
  static ContextState& of(int ordinal);

  [[nodiscard]] CUcontext raw() const { return primary_.context; }
  /// Never captures and runs no kernel: it allocates and frees when a user's stream cannot.
  [[nodiscard]] CUstream service_stream() const { return service_stream_.get(); }
  ReleaseQueue& releases() { return releases_; }
  /// Those that were created or wrapped, and that still exist.
  std::vector<std::shared_ptr<StreamState>> streams();

  std::shared_ptr<detail::StreamBackend> create_stream(const StreamOptions& options) override;
  std::shared_ptr<detail::StreamBackend> wrap_stream(void* handle,
                                                     std::shared_ptr<Owner> owner) override;
  void require_resident(const void* data, int64_t bytes) override;
  const std::shared_ptr<detail::PoolBackend>& default_pool() override { return pool_; }
  std::shared_ptr<detail::PoolBackend> create_pool() override;
  int64_t free_memory_bytes() override;
  void start_profiler() override;
  void stop_profiler() override;
  detail::Memory allocate_pinned(int64_t bytes) override;
  bool is_pinned(const TensorView& view) override;
  void synchronize() override;

 private:
  struct Primary {
    explicit Primary(int ordinal);
    ~Primary();
    CUdevice device = 0;
    CUcontext context = nullptr;
  };

  explicit ContextState(int ordinal);
  void remember(const std::shared_ptr<StreamState>& stream);

  Primary primary_;
  std::shared_ptr<detail::PoolBackend> pool_;
  Unique<CUstream, &Driver::cuStreamDestroy> service_stream_{raw()};
  ReleaseQueue releases_{*this};
  std::mutex streams_mutex_;
  /// A handle has one state, however often it is wrapped.
  std::map<void*, std::weak_ptr<StreamState>> streams_;
};

}  // namespace sluice::cuda
