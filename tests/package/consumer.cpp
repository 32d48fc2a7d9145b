// Reaches each thing that the library depends on: NVRTC, CUDA's headers, OpenMP and threads.

#include <iostream>
#include <sluice/sluice.hpp>

int main() try {
  using sluice::DType;
  const auto binary = sluice::Compiler({.max_cache_bytes = 0})
                          .compile({.text = "#include <cuda_bf16.h>\n"
                                            "__global__ void one(__nv_bfloat16* x) { *x = 1.0f; }"},
                                   "sm_90a");

  const auto stream = sluice::Context::host().create_stream();
  const auto ones = stream.allocate(DType::BF16, {1, 64});
  stream.fill(ones, 1);
  const auto weight =
      sluice::pack(stream, sluice::quantize({.codes = ones}, sluice::WeightFormat::MXFP4));
  const sluice::LinearPlan plan(stream,
                                {.weight = weight.spec(), .max_rows = 1, .output = DType::F32});
  const auto sum = stream.allocate<float>(1);
  plan.execute(stream, {.input = ones, .weight = weight, .output = sum.view().reshape({1, 1})});

  std::cout << "A cubin of " << binary.image.size() << " bytes; 64 ones make " << *sum.data()
            << '\n';
  return *sum.data() == 64 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
