#pragma once

// Read by the host and by kernels.

#include "device/vectors.cuh"

namespace sluice::device {

constexpr int kRoutingWarps = 4;

/// It has the values of the public Scoring.
enum class Scoring { SoftmaxThenTopK, TopKThenSoftmax, Sigmoid };

struct RoutingRule {
  int experts;
  int top_k;
  int groups;
  int top_groups;
  Scoring scoring;
  bool renormalize;
  int shared_experts;
  bool gates_shared;
};

/// Strides count elements.
struct RoutingArguments {
  const void* logits;
  const void* selection_bias;
  int* ids;
  float* weights;
  int64_t logit_stride;
  int tokens;
  float scale;
  FloatType bias_type;
};

}  // namespace sluice::device
