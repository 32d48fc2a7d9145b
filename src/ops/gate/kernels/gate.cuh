#pragma once

#include "device/sync.cuh"
#include "ops/gate/kernels/arguments.cuh"
#include "ops/gate/kernels/function.cuh"

namespace sluice::device::gate {

template <class Element, int kCount>
struct alignas(kCount * sizeof(typename Element::Storage)) Run {
  typename Element::Storage values[kCount];
};

/// kCount outputs of a row, from `column` on.
template <class Element, class Function, int kCount>
__forceinline__ void apply_to_run(const Arguments& arguments, int64_t row, int column) {
  using Storage = typename Element::Storage;
  using Values = Run<Element, kCount>;
  const Storage* input = static_cast<const Storage*>(arguments.input) +
                         row * arguments.input_stride +
                         column * (Function::kInHalves ? 1 : Function::kInputs);
  float values[2 * kCount] = {};
#pragma unroll
  for (int side = 0; side < Function::kInputs; ++side) {
    const Values run = *reinterpret_cast<const Values*>(
        input + side * (Function::kInHalves ? arguments.width : kCount));
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[side * kCount + i] = Element::to_float(run.values[i]);
  }
  Values results;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    results.values[i] =
        Element::from_float(Function::apply(values, values + kCount, i, arguments.limit));
  }
  *reinterpret_cast<Values*>(static_cast<Storage*>(arguments.output) +
                             row * arguments.output_stride + column) = results;
}

template <class Element, class Function>
__forceinline__ void run(const Arguments& arguments) {
  constexpr int kCount = kRunBytes / sizeof(typename Element::Storage);
  pdl_launch_and_wait();
  const int first = (blockIdx.x * blockDim.x + threadIdx.x) * kCount;
  if (first >= arguments.width) return;
  for (int row = blockIdx.y * blockDim.y + threadIdx.y; row < arguments.rows;
       row += gridDim.y * blockDim.y) {
    if (arguments.by_runs) {
      apply_to_run<Element, Function, kCount>(arguments, row, first);
      continue;
    }
    for (int column = first; column < min(first + kCount, arguments.width); ++column)
      apply_to_run<Element, Function, 1>(arguments, row, column);
  }
}

}  // namespace sluice::device::gate
