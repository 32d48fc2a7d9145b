#pragma once

#include <cstdint>
#include <iosfwd>
#include <string_view>

namespace sluice {

/// Element types. E2M1 is packed two to a byte, the even element in the low nibble.
enum class DType : uint8_t {
  BF16,
  F16,
  F32,
  F64,
  E4M3,
  E5M2,
  E8M0,
  E2M1,
  Bool,
  U8,
  I8,
  U16,
  I16,
  U32,
  I32,
  U64,
  I64,
};

int bit_width(DType dtype);

/// Bytes that `count` consecutive elements occupy, rounded up. Checked for overflow.
int64_t byte_size(DType dtype, int64_t count);

/// The lower-case name, such as "bf16".
std::string_view name(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace sluice
