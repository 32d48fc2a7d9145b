#pragma once

#include <cstdint>
#include <iosfwd>

namespace sluice {

struct Dim3 {
  uint32_t x = 1;
  uint32_t y = 1;
  uint32_t z = 1;

  bool operator==(const Dim3&) const = default;
};

std::ostream& operator<<(std::ostream& out, Dim3 size);

struct LaunchConfig {
  Dim3 grid{};  ///< In blocks.
  Dim3 block{};
  uint32_t shared_bytes = 0;  ///< Dynamic shared memory.
  Dim3 cluster{};             ///< In blocks; more than one needs sm_90.
  /// The kernel may start before the one ahead of it ends, and must itself wait for it with
  /// `griddepcontrol.wait`. Ignored before sm_90, and when switched off.
  bool dependent = false;
};

/// The one switch for PDL, for every later launch and capture in the process. It starts
/// on, unless the environment has SLUICE_DEPENDENT_LAUNCH=0.
void set_dependent_launch(bool enabled);
bool dependent_launch_enabled();

}  // namespace sluice
