// Compiles a kernel of your own at run time, and launches it with checked arguments.

#include <iostream>
#include <sluice/sluice.hpp>
#include <vector>

constexpr const char* kSource = R"(
template <class T>
__global__ void scale_add(T* y, const T* x, T factor, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] += factor * x[i];
})";

int main() try {
  const auto context = sluice::Context::cuda(0);
  const auto stream = context.create_stream();

  const auto module = sluice::Compiler::shared().load(
      context, {.text = kSource, .instantiations = {"scale_add<float>"}});
  const sluice::Kernel<float*, const float*, float, int> scale_add(module, "scale_add<float>");

  std::vector<float> values{1, 2, 3, 4};
  const auto x = stream.allocate<float>(4);
  const auto y = stream.allocate<float>(4);
  stream.copy_blocking(x, sluice::host_view(values));
  stream.fill(y, 0.5);
  scale_add.launch(stream, {.grid = {1}, .block = {32}}, y, x, 10.0F, 4);
  stream.copy_blocking(sluice::host_view(values), y);

  for (const float value : values) std::cout << value << '\n';  // 10.5, 20.5, 30.5, 40.5
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
