#pragma once

#include <cstdint>
#include <string>
#include <vector>

// Builds files apart from the library's writer, so that the two cannot share a mistake.

namespace sluice::test {

struct RawTensor {
  std::string name;
  std::string dtype;
  std::string shape;  ///< As JSON.
  std::string bytes;
};

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

inline std::string with_header(const std::string& header, const std::string& data = "") {
  return bytes_of<uint64_t>({header.size()}) + header + data;
}

/// The data starts at an odd offset, which the format allows.
inline std::string safetensors_bytes(const std::vector<RawTensor>& tensors) {
  std::string header = R"({"__metadata__":{})";
  std::string data;
  for (const RawTensor& tensor : tensors) {
    header += ",\"" + tensor.name + R"(":{"dtype":")" + tensor.dtype + R"(","shape":)" +
              tensor.shape + R"(,"data_offsets":[)" + std::to_string(data.size()) + "," +
              std::to_string(data.size() + tensor.bytes.size()) + "]}";
    data += tensor.bytes;
  }
  return with_header(header + (header.size() % 2 == 0 ? "}" : "} "), data);
}

}  // namespace sluice::test
