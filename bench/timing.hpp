#pragma once

#include <functional>

#include "sluice/sluice.hpp"

namespace sluice::bench {

/// Data is rotated through this much memory, so that L2 is cold.
constexpr int64_t kRotationBytes = 400'000'000;

/// How many copies of `bytes` fill the rotation.
int rotation_count(int64_t bytes);

/// Microseconds for one execution: the median over replays of a graph of many, each waiting for the
/// one before. `enqueue` is given which of the `copies` to use.
double time_us(const Stream& stream, int copies, const std::function<void(int copy)>& enqueue);

/// The same in a few milliseconds, from a short graph whose own launch counts a little.
double rough_time_us(const Stream& stream, int copies,
                     const std::function<void(int copy)>& enqueue);

/// The time that a simple kernel, launched without PDL, takes to read so many bytes once.
class Floor {
 public:
  explicit Floor(const Stream& stream) : stream_(stream) {}

  double read_us(int64_t bytes);

 private:
  Stream stream_;
  TensorView memory_;
};

}  // namespace sluice::bench
