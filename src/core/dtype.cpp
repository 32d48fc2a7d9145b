#include "sluice/core/dtype.hpp"

#include <array>
#include <ostream>

#include "core/sizes.hpp"

namespace sluice {
namespace {

struct DTypeTraits {
  std::string_view name;
  int bits;
};

// In the order of DType.
constexpr auto kTraits = std::to_array<DTypeTraits>({
    {"bf16", 16},
    {"f16", 16},
    {"f32", 32},
    {"f64", 64},
    {"e4m3", 8},
    {"e5m2", 8},
    {"e8m0", 8},
    {"e2m1", 4},
    {"bool", 8},
    {"u8", 8},
    {"i8", 8},
    {"u16", 16},
    {"i16", 16},
    {"u32", 32},
    {"i32", 32},
    {"u64", 64},
    {"i64", 64},
});

const DTypeTraits& traits(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  require(index < kTraits.size(), "dtype: expected a DType, got the value ", index);
  return kTraits[index];
}

}  // namespace

int bit_width(DType dtype) { return traits(dtype).bits; }

int64_t byte_size(DType dtype, int64_t count) {
  const int bits = bit_width(dtype);
  return bits < 8 ? ceil_div(count, 8 / bits) : checked_mul(count, bits / 8);
}

std::string_view name(DType dtype) { return traits(dtype).name; }

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name(dtype); }

}  // namespace sluice
