#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace sluice {

enum class ErrorCode {
  InvalidArgument,  ///< A spec or operand breaks its contract. Nothing was enqueued.
  Unsupported,      ///< The request is well formed, but not available on this context.
  InvalidFile,      ///< A file is damaged, incomplete or of an unknown scheme.
  Io,               ///< The operating system refused a file operation.
  StreamMismatch,   ///< Two branches of a graph were told to share one workspace.
  ContextMismatch,  ///< An operand lives on another device.
  NoDriver,         ///< There is no NVIDIA driver, or it sees no GPU.
  DriverTooOld,     ///< The driver does not support CUDA 13.
  NoCompiler,       ///< NVRTC could not be loaded.
  MissingLibrary,   ///< Another NVIDIA library, such as cuBLASLt, could not be loaded.
  CompileFailed,    ///< The message carries the compiler's log.
  OutOfMemory,
  InvalidCapture,  ///< The call cannot be captured, or the capture was invalidated.
  EmptyGraph,      ///< A capture recorded no work.
  ForeignNode,     ///< A node belongs to another graph.
  MissingKernel,   ///< A module or graph has no kernel of that name.
  DeviceFatal,     ///< The device faulted. Only a new process can use it again.
  Driver,          ///< Any other failure of the driver or an NVIDIA library.
  PlanFault,  ///< Earlier work of a plan met bad values on the device. The stream stays usable.
};

std::string_view name(ErrorCode code);

/// The only exception type that Sluice throws, apart from std::bad_alloc.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace sluice
