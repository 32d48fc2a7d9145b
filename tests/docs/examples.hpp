#pragma once

// The docs' C++ examples are included in tests, which declare what each takes for granted.
// cmake/DocExamples.cmake cuts them out.

#include <gmock/gmock.h>

#include "support/contexts.hpp"
#include "support/safetensors_bytes.hpp"
#include "support/temp_folder.hpp"
#include "support/vectors.hpp"

namespace sluice {

/// Stands in for Context in an example that names a GPU, so that it runs on the host too.
struct ExampleContext {
  static Context cuda(int /*ordinal*/) { return in_use; }
  static inline Context in_use = Context::host();
};

namespace test {

constexpr int64_t kWidth = 512;

inline RawTensor raw_ones(const std::string& layer, int64_t side) {
  const std::string count = std::to_string(side);
  return {layer + ".weight", "BF16", "[" + count + "," + count + "]",
          bytes_of(std::vector<uint16_t>(side * side, 0x3F80))};
}

/// Runs in a new folder, where the docs' models are small ones whose weights are all 1.
class Example : public WithStream, public testing::WithParamInterface<Device> {
 protected:
  void SetUp() override {
    open(GetParam());
    ExampleContext::in_use = context();
    std::filesystem::current_path(folder_.path());
    const std::string mlp = "model.layers.0.mlp.";
    std::vector tensors{raw_ones(mlp + "up_proj", kWidth), raw_ones(mlp + "down_proj", kWidth),
                        raw_ones("model.embed_tokens", 32)};
    folder_.write("SmolLM2-135M-Instruct/model.safetensors", safetensors_bytes(tensors));
    for (int expert = 0; expert < 128; ++expert) {
      for (const char* projection : {".gate_proj", ".up_proj", ".down_proj"}) {
        tensors.push_back(raw_ones(mlp + "experts." + std::to_string(expert) + projection, 32));
      }
    }
    tensors.insert(tensors.end(), {{"fp4.weight", "U8", "[1,8]", std::string(8, 0x22)},
                                   {"fp4.weight_scale", "F8_E4M3", "[1,1]", "8"},
                                   {"fp4.weight_scale_2", "F32", "[]", bytes_of<float>({1})},
                                   {"fp4.input_scale", "F32", "[]", bytes_of<float>({0x1p-8F})}});
    folder_.write("Qwen3-8B-NVFP4/model.safetensors", safetensors_bytes(tensors));
  }
  void TearDown() override { std::filesystem::current_path(before_); }

  [[nodiscard]] static Checkpoint model() { return Checkpoint::open("Qwen3-8B-NVFP4"); }
  [[nodiscard]] static MatrixView ones(int64_t n, int64_t k) {
    return {.codes = filled(DType::BF16, {n, k}, 1)};
  }
  [[nodiscard]] TensorView all(const Dims& shape, double value = 1,
                               DType dtype = DType::BF16) const {
    return to_device(stream(), filled(dtype, shape, value));
  }
  [[nodiscard]] TensorView ints(const std::vector<int>& values) const {
    return device_vector(stream(), values);
  }
  [[nodiscard]] Values read(const TensorView& view) const {
    context().synchronize();
    return values_of(to_host(stream(), view));
  }

 private:
  TempFolder folder_;
  std::filesystem::path before_ = std::filesystem::current_path();
};

}  // namespace test
}  // namespace sluice
