#pragma once

#include <atomic>

#include "runtime/backend.hpp"
#include "runtime/cuda/releases.hpp"
#include "runtime/cuda/scopes.hpp"

namespace sluice::cuda {

/// A device's primary context. Never destroyed: at exit the driver may be gone before we are.
class ContextState final : public detail::ContextBackend {
 public:
  static ContextState& of(int ordinal);

  [[nodiscard]] CUcontext raw() const { return primary_.context; }
  [[nodiscard]] CUmemoryPool pool() const { return pool_.get(); }
  /// Never captures and runs no kernel: it allocates and frees when a user's stream cannot.
  [[nodiscard]] CUstream service_stream() const { return service_stream_.get(); }
  ReleaseQueue& releases() { return releases_; }

  std::shared_ptr<detail::StreamBackend> create_stream() override;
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

  Primary primary_;
  Unique<CUmemoryPool, &Driver::cuMemPoolDestroy> pool_{raw()};
  Unique<CUstream, &Driver::cuStreamDestroy> service_stream_{raw()};
  ReleaseQueue releases_{*this};
};

}  // namespace sluice::cuda
