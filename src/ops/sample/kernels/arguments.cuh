#pragma once

// Read by the host and by kernels.

#include "device/faults.cuh"

namespace sluice::device {

constexpr int kSampleThreads = 1024;
constexpr int kMostBlocksPerRow = 8;

/// The seeds and the three rules may be null.
struct SampleArguments {
  const uint8_t* logits;
  uint64_t* seeds;
  const float* temperature;
  const int* top_k;
  const float* top_p;
  int* tokens;
  FaultRecord* status;
  int64_t pitch;  ///< In bytes.
  int vocabulary;
};

/// One row's parameters.
struct SampleRule {
  SampleRule(const SampleArguments& arguments, int row)
      : seed(arguments.seeds != nullptr ? arguments.seeds[row] : 0),
        temperature(arguments.temperature != nullptr ? arguments.temperature[row] : 1),
        top_k(arguments.top_k != nullptr ? arguments.top_k[row] : 0),
        top_p(arguments.top_p != nullptr ? arguments.top_p[row] : 1),
        has_seed(arguments.seeds != nullptr) {}

  [[nodiscard]] bool has_nan() const {
    return !(temperature < 1 || temperature >= 1) || !(top_p < 1 || top_p >= 1);
  }
  [[nodiscard]] bool is_greedy() const {
    return !(has_seed && temperature > 0 && top_p > 0) || top_k == 1;
  }
  /// Neither 0 nor infinite, nor is its reciprocal.
  [[nodiscard]] float safe_temperature() const {
    return temperature < 0x1p-100f ? 0x1p-100f : (temperature > 0x1p100f ? 0x1p100f : temperature);
  }

  uint64_t seed;
  float temperature;
  int top_k;
  float top_p;
  bool has_seed;
};

/// A seed is a SplitMix64 generator. Its next number keys a hash of the tokens.
class TokenNoise {
 public:
  static constexpr uint64_t next_seed(uint64_t seed) { return seed + 0x9E3779B97F4A7C15; }

  explicit TokenNoise(uint64_t seed) : key_(next_seed(seed)) {
    key_ = (key_ ^ key_ >> 30) * 0xBF58476D1CE4E5B9;
    key_ = (key_ ^ key_ >> 27) * 0x94D049BB133111EB;
    key_ ^= key_ >> 31;
  }

  /// Uniform over 32 bits.
  [[nodiscard]] uint32_t bits(uint32_t token) const {
    uint32_t hash = token * 0x9E3779B9 + static_cast<uint32_t>(key_);
    hash = (hash ^ hash >> 16) * 0x85EBCA6B + static_cast<uint32_t>(key_ >> 32);
    hash = (hash ^ hash >> 13) * 0xC2B2AE35;
    return (hash ^ hash >> 16) * 0x85EBCA6B;
  }

 private:
  uint64_t key_;
};

}  // namespace sluice::device
