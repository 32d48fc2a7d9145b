#include "runtime/cuda/driver.hpp"

#include <atomic>

#include "core/fail.hpp"
#include "runtime/library.hpp"

namespace sluice::cuda {
namespace {

constexpr int kRequiredVersion = 13000;
constexpr const char* kInstall = "install NVIDIA driver 580 or newer, or run on the host";

std::string describe(const Driver& table, CUresult status) {
  const char* name = nullptr;
  const char* text = nullptr;
  table.cuGetErrorName(status, &name);
  table.cuGetErrorString(status, &text);
  return name != nullptr && text != nullptr ? concat(name, ": ", text) : concat("error ", status);
}

Driver load() {
  const Library library("libcuda.so.1", ErrorCode::NoDriver,
                        concat("no NVIDIA driver: ", kInstall));
  // First, since an old driver lacks the next symbol.
  require_version(library["cuDriverGetVersion"]);
  return bind_driver(library["cuGetProcAddress_v2"]);
}

std::atomic<const Driver*> substitute = nullptr;

}  // namespace

void require_version(PFN_cuDriverGetVersion_v2020 get_version) {
  int version = 0;
  if (get_version(&version) != CUDA_SUCCESS) {
    fail(ErrorCode::NoDriver, "libcuda.so.1 is not a working driver: ", kInstall);
  }
  if (version < kRequiredVersion) {
    fail(ErrorCode::DriverTooOld, "the driver supports CUDA ", version / 1000, ".",
         version % 1000 / 10, " and Sluice needs 13.0: ", kInstall);
  }
}

Driver bind_driver(PFN_cuGetProcAddress_v12000 get_address) {
  const auto find = [&](const char* name, int since) {
    void* address = nullptr;  // A missing symbol is a success with a null pointer.
    get_address(name, &address, since, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    if (address == nullptr) {
      fail(ErrorCode::DriverTooOld, "the driver lacks ", name, ": ", kInstall);
    }
    return address;
  };
  Driver table;
#define SLUICE_BIND(name, version) \
  table.name = reinterpret_cast<PFN_##name##_v##version>(find(#name, version));
  SLUICE_DRIVER_FUNCTIONS(SLUICE_BIND)
#undef SLUICE_BIND

  if (const CUresult status = table.cuInit(0); status != CUDA_SUCCESS) {
    fail(ErrorCode::NoDriver, "the NVIDIA driver has no usable GPU (", describe(table, status),
         "): check nvidia-smi and CUDA_VISIBLE_DEVICES, or run on the host");
  }
  return table;
}

void substitute_driver(const Driver* table) { substitute = table; }

const Driver& driver() {
  if (const Driver* table = substitute.load(std::memory_order_acquire)) return *table;
  static const Driver table = load();
  return table;
}

void fail_call(CUresult status, const char* call) {
  const std::string what = concat(call, " failed with ", describe(driver(), status));
  switch (status) {
    case CUDA_ERROR_OUT_OF_MEMORY:
      fail(ErrorCode::OutOfMemory, what, "; drop buffers, or ask for less");
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
    case CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER:
      fail(ErrorCode::DriverTooOld, what, "; update the NVIDIA driver");
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_NVLINK_UNCORRECTABLE:
    case CUDA_ERROR_CONTAINED:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED:
    case CUDA_ERROR_TENSOR_MEMORY_LEAK:
    case CUDA_ERROR_EXTERNAL_DEVICE:
      fail(ErrorCode::DeviceFatal, what,
           "; earlier work faulted the device, so restart the process (compute-sanitizer finds the "
           "kernel)");
    case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
    case CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
    case CUDA_ERROR_STREAM_CAPTURE_MERGE:
    case CUDA_ERROR_STREAM_CAPTURE_UNMATCHED:
    case CUDA_ERROR_STREAM_CAPTURE_UNJOINED:
    case CUDA_ERROR_STREAM_CAPTURE_ISOLATION:
    case CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
    case CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD:
    case CUDA_ERROR_CAPTURED_EVENT: fail(ErrorCode::InvalidCapture, what);
    default: fail(ErrorCode::Driver, what);
  }
}

}  // namespace sluice::cuda
