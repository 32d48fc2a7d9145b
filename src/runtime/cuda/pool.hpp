#pragma once

#include "runtime/backend.hpp"
#include "runtime/cuda/scopes.hpp"

namespace sluice::cuda {

class ContextState;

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

}  // namespace sluice::cuda
