#pragma once

#include "runtime/cuda/driver.hpp"

namespace sluice::cuda {

/// Makes a context current, and restores the caller's. It cannot throw, so destructors may use it;
/// if it fails, the driver call that follows does too.
class CurrentContext {
 public:
  explicit CurrentContext(CUcontext context) {
    driver().cuCtxGetCurrent(&previous_);
    switched_ = previous_ != context && driver().cuCtxSetCurrent(context) == CUDA_SUCCESS;
  }
  ~CurrentContext() {
    if (switched_) driver().cuCtxSetCurrent(previous_);
  }
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;

 private:
  CUcontext previous_ = nullptr;
  bool switched_;
};

/// Also allows the calls that a capture, on any stream, would otherwise forbid and be broken by.
/// For housekeeping, which never touches a capturing stream.
class Housekeeping {
 public:
  explicit Housekeeping(CUcontext context)
      : current_(context),
        exchanged_(driver().cuThreadExchangeStreamCaptureMode(&mode_) == CUDA_SUCCESS) {}
  ~Housekeeping() {
    if (exchanged_) driver().cuThreadExchangeStreamCaptureMode(&mode_);
  }

 private:
  CurrentContext current_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool exchanged_;
};

/// Owns a driver handle, and gives it to `kDestroy`, a member of Driver, with its context current.
template <class Raw, auto kDestroy>
class Unique {
 public:
  explicit Unique(CUcontext context) : context_(context) {}
  ~Unique() {
    if (raw_ == nullptr) return;
    const Housekeeping scope(context_);
    (driver().*kDestroy)(raw_);
  }
  Unique(const Unique&) = delete;
  Unique& operator=(const Unique&) = delete;

  [[nodiscard]] Raw get() const { return raw_; }
  /// For the call that creates the handle.
  Raw* out() { return &raw_; }

 private:
  CUcontext context_;
  Raw raw_ = nullptr;
};

}  // namespace sluice::cuda
