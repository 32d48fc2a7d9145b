#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

namespace sluice::cuda {

// Their header is not in the runtime's wheel.
using PFN_cuProfilerStart_v4000 = CUresult (*)();
using PFN_cuProfilerStop_v4000 = CUresult (*)();

// Each symbol is pinned to a version, because newer ones of the same name take other arguments.
#define SLUICE_DRIVER_FUNCTIONS(X)                     \
  X(cuCtxGetCurrent, 4000)                             \
  X(cuCtxSetCurrent, 4000)                             \
  X(cuCtxSynchronize, 2000)                            \
  X(cuDeviceGet, 2000)                                 \
  X(cuDeviceGetAttribute, 2000)                        \
  X(cuDeviceGetCount, 2000)                            \
  X(cuDeviceGetName, 2000)                             \
  X(cuDevicePrimaryCtxRelease, 11000)                  \
  X(cuDevicePrimaryCtxRetain, 7000)                    \
  X(cuDeviceTotalMem, 3020)                            \
  X(cuDriverGetVersion, 2020)                          \
  X(cuEventCreate, 2000)                               \
  X(cuEventDestroy, 4000)                              \
  X(cuEventElapsedTime, 12080)                         \
  X(cuEventQuery, 2000)                                \
  X(cuEventRecord, 2000)                               \
  X(cuEventRecordWithFlags, 11010)                     \
  X(cuEventSynchronize, 2000)                          \
  X(cuFuncGetAttribute, 2020)                          \
  X(cuFuncGetName, 12030)                              \
  X(cuFuncGetParamInfo, 12040)                         \
  X(cuFuncSetAttribute, 9000)                          \
  X(cuGetErrorName, 6000)                              \
  X(cuGetErrorString, 6000)                            \
  X(cuGraphDestroy, 10000)                             \
  X(cuGraphExecDestroy, 10000)                         \
  X(cuGraphExecKernelNodeSetParams, 12000)             \
  X(cuGraphGetNodes, 10000)                            \
  X(cuGraphInstantiateWithFlags, 11040)                \
  X(cuGraphLaunch, 10000)                              \
  X(cuGraphRetainUserObject, 11030)                    \
  X(cuInit, 2000)                                      \
  X(cuLaunchKernelEx, 11060)                           \
  X(cuMemAllocFromPoolAsync, 11020)                    \
  X(cuMemFreeAsync, 11020)                             \
  X(cuMemFreeHost, 2000)                               \
  X(cuMemGetInfo, 3020)                                \
  X(cuMemHostAlloc, 2020)                              \
  X(cuMemPoolCreate, 11020)                            \
  X(cuMemPoolDestroy, 11020)                           \
  X(cuMemPoolGetAttribute, 11020)                      \
  X(cuMemPoolSetAttribute, 11020)                      \
  X(cuMemPoolTrimTo, 11020)                            \
  X(cuMemcpy2DAsync, 3020)                             \
  X(cuMemcpyAsync, 4000)                               \
  X(cuMemsetD16Async, 3020)                            \
  X(cuMemsetD2D16Async, 3020)                          \
  X(cuMemsetD2D32Async, 3020)                          \
  X(cuMemsetD2D8Async, 3020)                           \
  X(cuMemsetD32Async, 3020)                            \
  X(cuMemsetD8Async, 3020)                             \
  X(cuModuleGetFunction, 2000)                         \
  X(cuModuleGetGlobal, 3020)                           \
  X(cuModuleLoadData, 2000)                            \
  X(cuModuleLoadDataEx, 2010)                          \
  X(cuModuleUnload, 2000)                              \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050) \
  X(cuPointerGetAttributes, 7000)                      \
  X(cuProfilerStart, 4000)                             \
  X(cuProfilerStop, 4000)                              \
  X(cuStreamBeginCapture, 10010)                       \
  X(cuStreamCreateWithPriority, 5050)                  \
  X(cuStreamDestroy, 4000)                             \
  X(cuStreamEndCapture, 10000)                         \
  X(cuStreamGetCaptureInfo, 12030)                     \
  X(cuStreamGetCtx, 9020)                              \
  X(cuStreamGetPriority, 5050)                         \
  X(cuStreamIsCapturing, 10000)                        \
  X(cuStreamQuery, 2000)                               \
  X(cuStreamSynchronize, 2000)                         \
  X(cuStreamWaitEvent, 3020)                           \
  X(cuTensorMapEncodeTiled, 12000)                     \
  X(cuThreadExchangeStreamCaptureMode, 10010)          \
  X(cuUserObjectCreate, 11030)                         \
  X(cuUserObjectRelease, 11030)

/// cuda.h renames some of these with macros; that is harmless, as every use is renamed alike.
struct Driver {
#define SLUICE_DECLARE(name, version) PFN_##name##_v##version name = nullptr;
  SLUICE_DRIVER_FUNCTIONS(SLUICE_DECLARE)
#undef SLUICE_DECLARE
};

/// Loads and initialises the driver on first use. Throws NoDriver or DriverTooOld.
const Driver& driver();

/// The steps of loading, after libcuda has been found.
void require_version(PFN_cuDriverGetVersion_v2020 get_version);
Driver bind_driver(PFN_cuGetProcAddress_v12000 get_address);

/// Puts a test's table in the driver's place; null brings the driver back.
void substitute_driver(const Driver* table);

[[noreturn]] void fail_call(CUresult status, const char* call);

inline void check(CUresult status, const char* call) {
  if (status != CUDA_SUCCESS) [[unlikely]] {
    fail_call(status, call);
  }
}

}  // namespace sluice::cuda

/// Calls the driver and throws on failure. Destructors call driver() directly and drop the status.
#define SLUICE_CU(name, ...) \
  ::sluice::cuda::check(::sluice::cuda::driver().name(__VA_ARGS__), #name)
