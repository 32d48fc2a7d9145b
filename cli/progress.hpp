#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace sluice::cli {

/// A bar on stderr, drawn only on a terminal and only once the work has lasted a moment. It erases
/// itself when it is destroyed.
class ProgressBar {
 public:
  explicit ProgressBar(std::string label);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { clear(); }

  /// For work of unknown length.
  void show_label();
  /// Cheap enough to call often.
  void update(int64_t done, int64_t total);
  /// Erases the bar, so that a line can be printed. The next update draws it again.
  void clear();

 private:
  using Clock = std::chrono::steady_clock;

  std::string label_;
  bool on_terminal_;
  bool visible_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_drawn_ = start_;
};

}  // namespace sluice::cli
