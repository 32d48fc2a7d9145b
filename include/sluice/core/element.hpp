#pragma once

// C++ types for the elements of tensors.

#include <cstdint>
#include <optional>
#include <type_traits>

#include "sluice/core/dtype.hpp"

namespace sluice {

/// Storage for the types that C++ lacks, to name them in buffers and kernel signatures.
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
struct Float8E4M3 {
  uint8_t bits;
};
struct Float8E5M2 {
  uint8_t bits;
};

/// The DType of T, if it has one. Specialise it for types of your own, such as __nv_bfloat16.
template <class T>
inline constexpr std::optional<DType> kDTypeOf = []() -> std::optional<DType> {
  if (std::is_same_v<T, float>) return DType::F32;
  if (std::is_same_v<T, double>) return DType::F64;
  if (std::is_same_v<T, BFloat16>) return DType::BF16;
  if (std::is_same_v<T, Float16>) return DType::F16;
  if (std::is_same_v<T, Float8E4M3>) return DType::E4M3;
  if (std::is_same_v<T, Float8E5M2>) return DType::E5M2;
  if (std::is_same_v<T, bool>) return DType::Bool;
  if constexpr (std::is_integral_v<T>) {
    constexpr bool kSigned = std::is_signed_v<T>;
    if (sizeof(T) == 1) return kSigned ? DType::I8 : DType::U8;
    if (sizeof(T) == 2) return kSigned ? DType::I16 : DType::U16;
    if (sizeof(T) == 4) return kSigned ? DType::I32 : DType::U32;
    if (sizeof(T) == 8) return kSigned ? DType::I64 : DType::U64;
  }
  return std::nullopt;
}();
}  // namespace sluice
