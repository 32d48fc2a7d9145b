#include "gemm/cublaslt_api.hpp"

#include "runtime/library.hpp"

namespace sluice::lt {

const Api& Api::get() {
  static const Api instance = [] {
    const Library library("libcublasLt.so.13", ErrorCode::MissingLibrary,
                          "cuBLASLt 13 was not found: install the nvidia-cublas wheel or the CUDA "
                          "toolkit, and set SLUICE_CUDA_LIBRARY_DIR to its lib folder");
    Api api{};
    library.bind(api.create, "cublasLtCreate");
    library.bind(api.status_text, "cublasLtGetStatusString");
    library.bind(api.init_layout, "cublasLtMatrixLayoutInit_internal");
    library.bind(api.init_operation, "cublasLtMatmulDescInit_internal");
    library.bind(api.init_preference, "cublasLtMatmulPreferenceInit_internal");
    library.bind(api.set_layout, "cublasLtMatrixLayoutSetAttribute");
    library.bind(api.set_operation, "cublasLtMatmulDescSetAttribute");
    library.bind(api.set_preference, "cublasLtMatmulPreferenceSetAttribute");
    library.bind(api.suggest, "cublasLtMatmulAlgoGetHeuristic");
    library.bind(api.multiply, "cublasLtMatmul");
    return api;
  }();
  return instance;
}

}  // namespace sluice::lt
