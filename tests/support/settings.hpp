#pragma once

// Environment variables that vary the seeded tests, or make them longer.

#include <cstdint>
#include <cstdlib>
#include <string>

namespace sluice::test {

inline std::string setting(const char* name, const std::string& otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? text : otherwise;
}

inline uint64_t first_seed() { return std::stoull(setting("SLUICE_TEST_SEED", "0")); }

}  // namespace sluice::test
