#pragma once

// Read by the host and by kernels. A slot is one of a token's top_k choices.

#include "device/faults.cuh"
#include "gemm/kernels/groups.cuh"

namespace sluice::device {

constexpr int kMaxExperts = 1024;
constexpr int kBucketThreads = 1024;
constexpr int kSpreadThreads = 128;
constexpr int kSumThreads = 128;

/// Shared memory for a GEMM that buckets its slots itself.
constexpr int bucket_scratch_bytes(int experts, int slots) { return 4 * (3 * experts + slots); }

struct BucketArguments {
  Slots slots;
  // What it writes: see Routes.
  int* rows;
  int* offsets;
  int* sources;
  FaultRecord* status;
  int experts;
  int top_k;
};

/// From a row for each token to a row for each slot. Strides are between rows, then columns.
struct SpreadPart {
  const void* tokens;
  void* slots;
  int64_t token_strides[2];
  int64_t slot_strides[2];
  int columns;
};

struct SpreadArguments {
  const int* places;
  SpreadPart values;  ///< In units of 16 bytes.
  SpreadPart scales;  ///< Of f32. It may have no columns.
};

/// Strides count elements. The gate and the input's rows start on 16-byte boundaries.
struct SharedExpert {
  const uint16_t* output;
  const uint16_t* gate;  ///< Null for a weight of 1.
  const uint16_t* input;
  int64_t output_stride;
  int64_t input_stride;
};

/// Strides count elements.
struct SumArguments {
  Indices ids;
  const int* places;  ///< Null if each slot has the row of its own number.
  const void* weights;
  const uint16_t* partials;
  const uint16_t* residual;
  uint16_t* output;
  int64_t partial_stride;
  int64_t residual_stride;
  int64_t output_stride;
  int hidden;
  int experts;
  int blocks_per_token;
  FloatType weight_type;
  /// Rows of the residual and of both outputs start on 16-byte boundaries.
  bool aligned;
  SharedExpert shared;
};

}  // namespace sluice::device
