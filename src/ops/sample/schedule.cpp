#include "ops/sample/schedule.hpp"

#include "ops/sample/kernels/arguments.cuh"
#include "weights/dequantizer.hpp"
#include "weights/stored/kernels/fragments.cuh"

namespace sluice::sampling {
namespace {

BuiltinKernel draw_kernel(std::string_view name, const std::string& function) {
  return entry_kernel(name, "ops/sample/kernels/draw.cuh", "DrawArguments", "kSampleThreads",
                      function + "(arguments)");
}

/// As many as have work, while all rows still run at once. More than one needs clusters.
int blocks_per_row(int64_t rows, int64_t vocabulary, const DeviceProperties& device) {
  if (device.compute_capability < 90) return 1;
  const int64_t with_work = ceil_div(vocabulary, device::kSampleThreads * device::kFragmentSize);
  // A cluster lies within one GPC, so large ones leave some SMs unused.
  const int64_t idle = device.multiprocessors / rows;
  const int64_t fitting = idle > 2 ? idle * 7 / 8 : idle;
  return std::bit_floor<uint32_t>(
      std::clamp<int64_t>(std::min(with_work, fitting), 1, device::kMostBlocksPerRow));
}

}  // namespace

BuiltinKernel plain_kernel(DType logits) {
  const int key_bits = logits == DType::F16 ? 24 : bit_width(logits);
  return entry_kernel("sample", "ops/sample/kernels/sample.cuh", "SampleArguments",
                      "kSampleThreads",
                      concat("sample<", element_type(logits), ", ", key_bits, ">(arguments)"));
}

BuiltinKernel options_kernel(DType logits) {
  return draw_kernel("sample_options", concat("draw<", element_type(logits), ", false>"));
}

BuiltinKernel rejection_kernel(DType logits) {
  return draw_kernel("rejection_sample", concat("draw<", element_type(logits), ", true>"));
}

BuiltinKernel logprobs_kernel(DType logits) {
  return draw_kernel("logprobs", concat("score<", element_type(logits), ">"));
}

LaunchConfig cluster_per_row(int64_t rows, int64_t vocabulary, const DeviceProperties& device,
                             int shared_bytes) {
  const int blocks = blocks_per_row(rows, vocabulary, device);
  return pdl_launch({blocks, rows}, device::kSampleThreads, shared_bytes, blocks);
}

}  // namespace sluice::sampling
