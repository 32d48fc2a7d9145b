#pragma once

#include <string>
#include <vector>

#include "runtime/support/fake_device.hpp"
#include "sluice/runtime/context.hpp"

namespace sluice::test {

/// Stands behind the driver's function table while it lives. Contexts last for the process, so each
/// one brings two devices with ordinals never seen before.
class FakeDriver {
 public:
  explicit FakeDriver(int compute_capability = 90);
  ~FakeDriver();
  FakeDriver(const FakeDriver&) = delete;
  FakeDriver& operator=(const FakeDriver&) = delete;

  /// Of device 0 or 1.
  [[nodiscard]] Context context(int index = 0) const;

  /// Fails the call with this number, counted from 1 since construction.
  void fail_call(int64_t number, CUresult status);
  /// Fails all later calls that need a context, as after a fault on the device.
  void fail_from_now_on(CUresult status);

  [[nodiscard]] int64_t call_count() const;
  /// Its name; empty if the planned failure has not come.
  [[nodiscard]] std::string failed_call() const;

  /// Broken rules of the driver's, such as a use after a free.
  [[nodiscard]] std::vector<std::string> violations() const;
  /// What is alive beyond each context's own stream and pool, and any free that was made to fail.
  [[nodiscard]] std::vector<std::string> leaks() const;
};

}  // namespace sluice::test
