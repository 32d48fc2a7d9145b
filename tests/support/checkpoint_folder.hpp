#pragma once

#include "sluice/formats/checkpoint.hpp"
#include "support/expect_error.hpp"
#include "support/safetensors_bytes.hpp"
#include "support/temp_folder.hpp"

// Small quantised layers, and a fixture that writes them to a folder and opens it.

namespace sluice::test {

using RawTensors = std::vector<RawTensor>;

// Each holds one row whose codes are all 1.5, under block scales of 2.
inline RawTensors modelopt_layer() {
  return {{"m.weight", "U8", "[1,8]", std::string(8, 0x33)},
          {"m.weight_scale", "F8_E4M3", "[1,1]", "\x40"},
          {"m.weight_scale_2", "F32", "[]", bytes_of<float>({4})}};
}

inline RawTensors nvfp4_layer() {
  return {{"nv.weight_packed", "U8", "[1,8]", std::string(8, 0x33)},
          {"nv.weight_scale", "F8_E4M3", "[1,1]", "\x40"},
          {"nv.weight_global_scale", "F32", "[1]", bytes_of<float>({4})}};
}

inline RawTensors mxfp4_layer() {
  return {{"mx.weight_packed", "U8", "[1,16]", std::string(16, 0x33)},
          {"mx.weight_scale", "U8", "[1,1]", "\x80"}};
}

/// One row of 24 threes, under scales of 1 and 2 for groups of 16.
inline RawTensors gptq_layer(int zeros) {
  std::vector<int32_t> groups(16, 0);
  groups.resize(24, 1);
  return {{"q.qweight", "I32", "[3,1]", std::string(12, 0x33)},
          {"q.qzeros", "I32", "[2,1]", std::string(8, static_cast<char>(zeros))},
          {"q.scales", "F32", "[2,1]", bytes_of<float>({1, 2})},
          {"q.g_idx", "I32", "[24]", bytes_of(groups)}};
}

/// Eight rows of one value, the first of them 1.5.
inline RawTensors awq_layer() {
  return {{"q.qweight", "I32", "[1,1]", "3333"},
          {"q.qzeros", "I32", "[1,1]", "0000"},
          {"q.scales", "F16", "[1,8]", bytes_of(std::vector<uint16_t>(8, 0x3800))}};
}

inline RawTensors operator+(RawTensors first, const RawTensors& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class CheckpointFolder : public testing::Test {
 protected:
  void write_weights(const RawTensors& tensors, const char* file = "model.safetensors") const {
    folder_.write(file, safetensors_bytes(tensors));
  }
  void write_settings(const std::string& json) const {
    folder_.write("config.json", R"({"quantization_config":)" + json + "}");
  }
  void write_index(const std::string& weight_map) const {
    folder_.write("model.safetensors.index.json", R"({"weight_map":)" + weight_map + "}");
  }
  [[nodiscard]] Checkpoint open() const { return Checkpoint::open(folder_.path()); }
  void expect_refusal(const std::string& text) const {
    EXPECT_THAT([&] { (void)open(); }, fails_with(ErrorCode::InvalidFile, text));
  }
  [[nodiscard]] double first_value(const char* layer) const {
    const MatrixView matrix = open().matrix(layer);
    std::vector<double> row(matrix.k());
    decode_row(matrix, 0, row);
    return row[0];
  }

  TempFolder folder_;
};

}  // namespace sluice::test
