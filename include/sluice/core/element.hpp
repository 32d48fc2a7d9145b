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
  if constexpr (std::is_same_v<T, bool>) {
    return DType::Bool;
  } else if constexpr (std::is_integral_v<T>) {
    constexpr bool kSigned = std::is_signed_v<T>;
    if (sizeof(T) == 1) return kSigned ? DType::I8 : DType::U8;
    if (sizeof(T) == 2) return kSigned ? DType::I16 : DType::U16;
    if (sizeof(T) == 4) return kSigned ? DType::I32 : DType::U32;
    if (sizeof(T) == 8) return kSigned ? DType::I64 : DType::U64;
  }
  return std::nullopt;
}();
template <>
inline constexpr std::optional<DType> kDTypeOf<float> = DType::F32;
template <>
inline constexpr std::optional<DType> kDTypeOf<double> = DType::F64;
template <>
inline constexpr std::optional<DType> kDTypeOf<BFloat16> = DType::BF16;
template <>
inline constexpr std::optional<DType> kDTypeOf<Float16> = DType::F16;
template <>
inline constexpr std::optional<DType> kDTypeOf<Float8E4M3> = DType::E4M3;
template <>
inline constexpr std::optional<DType> kDTypeOf<Float8E5M2> = DType::E5M2;

}  // namespace sluice
