#include "cublas.hpp"

#include "core/sizes.hpp"
#include "data.hpp"
#include "runtime/cuda/stream.hpp"
#include "runtime/library.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

// Declared here, so that building needs no cuBLAS headers.
constexpr int kAsIs = 0;           // CUBLAS_OP_N
constexpr int kTransposed = 1;     // CUBLAS_OP_T
constexpr int kBF16 = 14;          // CUDA_R_16BF
constexpr int kSumInF32 = 68;      // CUBLAS_COMPUTE_32F
constexpr int kAnyAlgorithm = -1;  // CUBLAS_GEMM_DEFAULT

struct Api {
  Api() {
    const Library library("libcublas.so.13", ErrorCode::MissingLibrary,
                          "cuBLAS 13 was not found: install the nvidia-cublas wheel or the CUDA "
                          "toolkit, and set SLUICE_CUDA_LIBRARY_DIR to its lib folder");
    library.bind(create, "cublasCreate_v2");
    library.bind(destroy, "cublasDestroy_v2");
    library.bind(set_stream, "cublasSetStream_v2");
    library.bind(set_workspace, "cublasSetWorkspace_v2");
    library.bind(gemm, "cublasGemmEx");
  }

  int (*create)(void** handle) = nullptr;
  int (*destroy)(void* handle) = nullptr;
  int (*set_stream)(void* handle, void* stream) = nullptr;
  int (*set_workspace)(void* handle, void* memory, size_t bytes) = nullptr;
  int (*gemm)(void* handle, int op_a, int op_b, int m, int n, int k, const void* alpha,
              const void* a, int a_type, int a_stride, const void* b, int b_type, int b_stride,
              const void* beta, void* c, int c_type, int c_stride, int sum_type,
              int algorithm) = nullptr;
};

const Api& api() {
  static const Api instance;
  return instance;
}

void check(int status) {
  if (status != 0) fail(ErrorCode::Driver, "cuBLAS failed with status ", status);
}

}  // namespace

Cublas::Cublas(const Stream& stream)
    : stream_(stream), workspace_(stream.allocate(DType::U8, {32 << 20})) {
  const cuda::CurrentContext scope(cuda::StreamState::of(stream).state().raw());
  void* handle = nullptr;
  check(api().create(&handle));
  handle_ = {handle, api().destroy};
  check(api().set_stream(handle, stream.native_handle()));
  check(api().set_workspace(handle, workspace_.data, workspace_.size_bytes()));
}

double Cublas::product_us(int64_t m, int64_t n, int64_t k) {
  const cuda::CurrentContext scope(cuda::StreamState::of(stream_).state().raw());
  const int copies = rotation_count(2 * n * k);
  if (weights_.shape != Dims{copies * n, k}) {
    weights_ = {};
    weights_ = random_activations(stream_, DType::BF16, copies * n, k);
  }
  const TensorView input = random_activations(stream_, DType::BF16, m, k);
  const TensorView output = stream_.allocate(DType::BF16, {m, n});
  const auto multiply = [&](int copy) {
    const float one = 1;
    const float zero = 0;
    check(api().gemm(handle_.get(), kTransposed, kAsIs, n, m, k, &one,
                     weights_.slice(0, copy * n, (copy + 1) * n).data, kBF16, k, input.data, kBF16,
                     k, &zero, output.data, kBF16, n, kSumInF32, kAnyAlgorithm));
  };
  multiply(0);  // The first call loads kernels, which cannot be captured.
  return time_us(stream_, copies, multiply);
}

}  // namespace sluice::bench
