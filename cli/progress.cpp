#include "progress.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

namespace sluice::cli {
namespace {

constexpr int kWidth = 30;
constexpr std::chrono::milliseconds kRedrawInterval{100};

}  // namespace

ProgressBar::ProgressBar(std::string label)
    : label_(std::move(label)), on_terminal_(isatty(STDERR_FILENO) != 0) {}

void ProgressBar::update(int64_t done, int64_t total) {
  const Clock::time_point now = Clock::now();
  if (!on_terminal_ || total <= 0 || now - last_drawn_ < kRedrawInterval) return;
  const double share = std::clamp(static_cast<double>(done) / static_cast<double>(total), 0.0, 1.0);
  std::string bar(static_cast<size_t>(share * kWidth), '#');
  bar.resize(kWidth, '.');
  std::fprintf(stderr, "\r%s [%s] %3.0f%%", label_.c_str(), bar.c_str(), 100 * share);
  const double elapsed = std::chrono::duration<double>(now - start_).count();
  if (share > 0 && elapsed > 1) std::fprintf(stderr, "  %.0f s left", elapsed / share - elapsed);
  std::fputs("\x1b[K", stderr);
  visible_ = true;
  last_drawn_ = now;
}

void ProgressBar::show_label() {
  if (on_terminal_) std::fprintf(stderr, "\r%s...", label_.c_str());
  visible_ = on_terminal_;
}

void ProgressBar::clear() {
  if (visible_) std::fputs("\r\x1b[K", stderr);
  visible_ = false;
}

}  // namespace sluice::cli
