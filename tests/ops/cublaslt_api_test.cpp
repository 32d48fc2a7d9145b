// Our declarations of cuBLASLt against its own header, where that is installed.

#include "gemm/cublaslt_api.hpp"

#include <gtest/gtest.h>

#if __has_include(<cublasLt.h>) && __has_include(<crt/host_defines.h>)
#include <cublasLt.h>

namespace sluice::lt {
namespace {

TEST(CublasLtApi, AgreesWithItsHeader) {
  EXPECT_GE(sizeof(Layout), sizeof(cublasLtMatrixLayoutOpaque_t));
  EXPECT_GE(sizeof(Operation), sizeof(cublasLtMatmulDescOpaque_t));
  EXPECT_GE(sizeof(Preference), sizeof(cublasLtMatmulPreferenceOpaque_t));
  EXPECT_EQ(sizeof(Algorithm), sizeof(cublasLtMatmulAlgo_t));
  EXPECT_EQ(sizeof(Suggestion), sizeof(cublasLtMatmulHeuristicResult_t));
  const auto mode = [](ScaleMode value) { return static_cast<int>(value); };
  const std::pair<int, int> constants[] = {
      {kSuccess, CUBLAS_STATUS_SUCCESS},
      {kOutOfMemory, CUBLAS_STATUS_ALLOC_FAILED},
      {kInvalidValue, CUBLAS_STATUS_INVALID_VALUE},
      {kNotSupported, CUBLAS_STATUS_NOT_SUPPORTED},
      {kF32, CUDA_R_32F},
      {kF16, CUDA_R_16F},
      {kBF16, CUDA_R_16BF},
      {kE4M3, CUDA_R_8F_E4M3},
      {kSumInF32, CUBLAS_COMPUTE_32F},
      {kBatchCount, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT},
      {kBatchStride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET},
      {kTransposeA, CUBLASLT_MATMUL_DESC_TRANSA},
      {kTransposeB, CUBLASLT_MATMUL_DESC_TRANSB},
      {kEpilogue, CUBLASLT_MATMUL_DESC_EPILOGUE},
      {kBiasPointer, CUBLASLT_MATMUL_DESC_BIAS_POINTER},
      {kScalePointerA, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER},
      {kScalePointerB, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER},
      {kScaleModeA, CUBLASLT_MATMUL_DESC_A_SCALE_MODE},
      {kScaleModeB, CUBLASLT_MATMUL_DESC_B_SCALE_MODE},
      {kAddBias, CUBLASLT_EPILOGUE_BIAS},
      {mode(ScaleMode::Scalar), CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F},
      {mode(ScaleMode::Vector), CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F},
      {mode(ScaleMode::Blocks1x128), CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F},
      {mode(ScaleMode::Blocks128x128), CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F},
      {kMaxWorkspace, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES},
      {kReductionSchemes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK},
      {kAlignmentA, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES},
      {kAlignmentA + 3, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES},
      {kReduceInF32, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
  };
  for (const auto& [ours, theirs] : constants) EXPECT_EQ(ours, theirs);
}

}  // namespace
}  // namespace sluice::lt
#else
TEST(CublasLtApi, AgreesWithItsHeader) { GTEST_SKIP() << "this test needs cuBLASLt's header"; }
#endif
