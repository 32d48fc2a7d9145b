#pragma once

#include <string>

#include "gemm/kernels/arguments.cuh"
#include "gemm/kernels/tiling.cuh"
#include "jit/builtin.hpp"
#include "weights/dequantizer.hpp"

namespace sluice::gemm {

/// All that selects a kernel beside its tiling.
struct GemmTypes {
  WeightDequantizer dequantizer;
  DType output;
  device::Gate gate = device::Gate::None;
  device::LateScale late_scale = device::LateScale::None;
  bool batch_invariant = false;
};

/// N and K are arguments, so every shape that chooses this tiling shares the kernel.
BuiltinKernel gemm_kernel(const device::Tiling& tiling, const GemmTypes& types);

/// A struct that is built of the GEMM's parts, and its kernel.
struct Entry {
  std::string name;
  std::string type;
  std::string arguments;
  std::vector<std::string> headers;
  std::string more{};  ///< The type's template arguments after the first three.
};

/// Of one whose tiles each take a matrix of a bank.
BuiltinKernel bank_kernel(const device::Tiling& tiling, const GemmTypes& types, const Entry& entry);

/// What a grouped kernel has beside those: two of GroupedGemm's parameters, and their headers.
struct GroupedTypes {
  std::string inputs = "StoredInputs";
  std::string router = "GivenRoutes";
  std::vector<std::string> headers{};
  bool may_pair = false;
};

BuiltinKernel grouped_kernel(const device::Tiling& tiling, const GemmTypes& types,
                             const GroupedTypes& grouped);

}  // namespace sluice::gemm
