#include "start.hpp"

#include <chrono>

#include "examples/decoder/decoder.hpp"
#include "random_model.hpp"

namespace sluice::bench {

void run_start_suite(const Stream& stream, Report& report) {
  report.expect(3);
  // No entry is ever in a folder under a device, and none can be stored there.
  Compiler::set_shared(Compiler({.cache_directory = "/dev/null/kernels"}));
  ModelShape shape = *std::ranges::find(model_shapes(), "llama-3.1-8b", &ModelShape::name);
  shape.layers = 1;
  const RandomModel model = random_model(stream, shape, WeightFormat::NVFP4);
  stream.synchronize();

  const auto start = std::chrono::steady_clock::now();
  const auto reached = [&](const char* point) {
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    report.add({{"suite", "start"}, {"case", point}, {"us", time.count()}});
  };
  decoder::Decoder decoder(stream, model.config, model.weights,
                           {.batch = 32, .context = 4096, .chunk = 4096});
  reached("plans made");
  decoder.resume(std::vector(32, decoder::Tokens(129, 1)));
  decoder.step();
  stream.synchronize();
  reached("first token");
  wait_for_kernels();
  reached("all kernels loaded");
}

}  // namespace sluice::bench
