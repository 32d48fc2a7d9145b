#pragma once

#include <cstdint>

#include "sluice/core/handle.hpp"

namespace sluice {

struct PoolStatistics {
  int64_t used_bytes = 0;      ///< In buffers.
  int64_t reserved_bytes = 0;  ///< Taken from the device: those, and what is kept for reuse.
  int64_t peak_used_bytes = 0;
  int64_t peak_reserved_bytes = 0;
};

/// Device memory that is handed out and taken back in stream order. Its buffers keep it alive.
class MemoryPool : public detail::Handle<detail::PoolBackend> {
 public:
  using Handle::Handle;

  /// At each synchronisation the pool shrinks to this size, as far as its buffers allow. It starts
  /// with no limit.
  void set_release_threshold(int64_t bytes) const;

  /// Shrinks it now. Memory whose release has not been synchronised with may stay.
  void trim(int64_t keep_bytes = 0) const;

  [[nodiscard]] PoolStatistics statistics() const;
};

}  // namespace sluice
