#pragma once

// Read by the host and by kernels.

#include "ops/moe/kernels/arguments.cuh"
#include "ops/routing/kernels/arguments.cuh"

namespace sluice::device {

/// Of both kernels of a layer with one token.
struct TokenArguments {
  GemmArguments gemm;
  SumArguments sum;
  RoutingArguments routing;
  FaultRecord* status;
};

}  // namespace sluice::device
