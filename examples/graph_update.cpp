// Captures one step as a graph, then gives its kernel new arguments and a new size for each launch.

#include <iostream>
#include <sluice/sluice.hpp>

constexpr const char* kSource = R"(
extern "C" __global__ void add(int* sums, int amount) { sums[blockIdx.x] += amount; })";

int main() try {
  const auto context = sluice::Context::cuda(0);
  const auto stream = context.create_stream();
  const sluice::Kernel<int*, int> add(sluice::Compiler::shared().load(context, {.text = kSource}),
                                      "add");
  const auto sums = stream.allocate<int>(3);
  const auto result = context.allocate_pinned(sluice::DType::I32, {3});
  stream.fill(sums, 0);

  const auto graph = stream.capture([&] {
    add.launch(stream, {.grid = {1}}, sums, 0);
    stream.copy(result, sums);
  });
  const auto node = graph.find_kernel("add");

  for (int step = 1; step <= 3; ++step) {
    add.update(graph, node, {.grid = {static_cast<uint32_t>(step)}}, sums, 10 * step);
    graph.launch(stream);
    for (const int sum : result.wait_for<int>()) std::cout << sum << ' ';
    std::cout << '\n';  // 10 0 0, then 30 20 0, then 60 50 30
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
