#pragma once

// The part of cuBLASLt's C interface that we use. Its own header comes only in a 400 MB package,
// which building should not need; a test compares the two where that header is installed.

#include <cstddef>
#include <cstdint>

#include "runtime/library.hpp"

namespace sluice::lt {

// These three are passed with their sizes, and have grown between releases.
struct Layout {
  uint64_t opaque[16];
};
struct Operation {
  uint64_t opaque[32];
};
struct Preference {
  uint64_t opaque[16];
};
struct Algorithm {
  uint64_t opaque[8];
  bool operator==(const Algorithm&) const = default;
};
struct Suggestion {
  Algorithm algorithm;
  size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
};

constexpr int kSuccess = 0;
constexpr int kOutOfMemory = 3;
constexpr int kInvalidValue = 7;
constexpr int kNotSupported = 15;

constexpr int kF32 = 0;
constexpr int kF16 = 2;
constexpr int kBF16 = 14;
constexpr int kE4M3 = 28;
constexpr int kSumInF32 = 68;

// Attributes of a Layout.
constexpr int kBatchCount = 5;
constexpr int kBatchStride = 6;

// Of an Operation, and their values.
constexpr int kTransposeA = 3;
constexpr int kTransposeB = 4;
constexpr int kEpilogue = 7;
constexpr int kBiasPointer = 8;
constexpr int kScalePointerA = 17;
constexpr int kScalePointerB = 18;
constexpr int kScaleModeA = 31;
constexpr int kScaleModeB = 32;
constexpr int kAddBias = 4;

enum class ScaleMode : int { Scalar = 0, Vector = 3, Blocks1x128 = 4, Blocks128x128 = 5 };

// Of a Preference. The alignments of B, C and D follow A's.
constexpr int kMaxWorkspace = 1;
constexpr int kReductionSchemes = 3;
constexpr int kAlignmentA = 5;
constexpr int kReduceInF32 = 2;

/// Loaded on first use. Throws MissingLibrary.
struct Api {
  static const Api& get() {
    static const auto* const instance = new Api;
    return *instance;
  }

  const Library library{"libcublasLt.so.13", ErrorCode::MissingLibrary,
                        "cuBLASLt 13 was not found: install the nvidia-cublas wheel or the CUDA "
                        "toolkit, and set SLUICE_CUDA_LIBRARY_DIR to its lib folder"};
  int (*create)(void** handle) = library["cublasLtCreate"];
  const char* (*status_text)(int status) = library["cublasLtGetStatusString"];
  int (*init_layout)(Layout*, size_t size, int type, uint64_t rows, uint64_t columns,
                     int64_t stride) = library["cublasLtMatrixLayoutInit_internal"];
  int (*init_operation)(Operation*, size_t size, int sum_type,
                        int scale_type) = library["cublasLtMatmulDescInit_internal"];
  int (*init_preference)(Preference*,
                         size_t size) = library["cublasLtMatmulPreferenceInit_internal"];
  int (*set_layout)(Layout*, int attribute, const void* value,
                    size_t size) = library["cublasLtMatrixLayoutSetAttribute"];
  int (*set_operation)(Operation*, int attribute, const void* value,
                       size_t size) = library["cublasLtMatmulDescSetAttribute"];
  int (*set_preference)(Preference*, int attribute, const void* value,
                        size_t size) = library["cublasLtMatmulPreferenceSetAttribute"];
  int (*suggest)(void* handle, const Operation*, const Layout* a, const Layout* b, const Layout* c,
                 const Layout* d, const Preference*, int wanted, Suggestion*,
                 int* found) = library["cublasLtMatmulAlgoGetHeuristic"];
  int (*multiply)(void* handle, const Operation*, const void* alpha, const void* a, const Layout*,
                  const void* b, const Layout*, const void* beta, const void* c, const Layout*,
                  void* d, const Layout*, const Algorithm*, void* workspace, size_t workspace_bytes,
                  void* stream) = library["cublasLtMatmul"];
};

}  // namespace sluice::lt
