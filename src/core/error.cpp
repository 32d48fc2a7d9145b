#include "sluice/core/error.hpp"

namespace sluice {

std::string_view name(ErrorCode code) {
  switch (code) {
    case ErrorCode::InvalidArgument: return "InvalidArgument";
    case ErrorCode::Unsupported: return "Unsupported";
    case ErrorCode::InvalidFile: return "InvalidFile";
    case ErrorCode::Io: return "Io";
    case ErrorCode::StreamMismatch: return "StreamMismatch";
    case ErrorCode::ContextMismatch: return "ContextMismatch";
    case ErrorCode::NoDriver: return "NoDriver";
    case ErrorCode::DriverTooOld: return "DriverTooOld";
    case ErrorCode::NoCompiler: return "NoCompiler";
    case ErrorCode::MissingLibrary: return "MissingLibrary";
    case ErrorCode::CompileFailed: return "CompileFailed";
    case ErrorCode::OutOfMemory: return "OutOfMemory";
    case ErrorCode::InvalidCapture: return "InvalidCapture";
    case ErrorCode::EmptyGraph: return "EmptyGraph";
    case ErrorCode::ForeignNode: return "ForeignNode";
    case ErrorCode::MissingKernel: return "MissingKernel";
    case ErrorCode::DeviceFatal: return "DeviceFatal";
    case ErrorCode::Driver: return "Driver";
    case ErrorCode::PlanFault: return "PlanFault";
  }
  return "unknown";
}

}  // namespace sluice
