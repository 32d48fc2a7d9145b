#pragma once

// The element types' other names, and what importing and exporting DLPack tensors share.

#include <dlpack/dlpack.h>

#include <array>

#include "sluice/core/dtype.hpp"

namespace sluice::python {

struct DLPackType {
  DType dtype;
  DLDataTypeCode code;
  const char* python_name;
  std::string_view torch_name;
};

inline constexpr auto kDLPackTypes = std::to_array<DLPackType>({
    {DType::BF16, kDLBfloat, "BF16", "bfloat16"},
    {DType::F16, kDLFloat, "F16", "float16"},
    {DType::F32, kDLFloat, "F32", "float32"},
    {DType::F64, kDLFloat, "F64", "float64"},
    {DType::E4M3, kDLFloat8_e4m3fn, "E4M3", "float8_e4m3fn"},
    {DType::E5M2, kDLFloat8_e5m2, "E5M2", "float8_e5m2"},
    {DType::E8M0, kDLFloat8_e8m0fnu, "E8M0", "float8_e8m0fnu"},
    {DType::E2M1, kDLFloat4_e2m1fn, "E2M1", "float4_e2m1fn_x2"},
    {DType::Bool, kDLBool, "Bool", "bool"},
    {DType::U8, kDLUInt, "U8", "uint8"},
    {DType::I8, kDLInt, "I8", "int8"},
    {DType::U16, kDLUInt, "U16", "uint16"},
    {DType::I16, kDLInt, "I16", "int16"},
    {DType::U32, kDLUInt, "U32", "uint32"},
    {DType::I32, kDLInt, "I32", "int32"},
    {DType::U64, kDLUInt, "U64", "uint64"},
    {DType::I64, kDLInt, "I64", "int64"},
});
static_assert(kDLPackTypes.size() == static_cast<size_t>(DType::I64) + 1);

template <class Managed>
constexpr bool kIsVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;

/// A capsule's name, until a consumer takes its tensor.
template <class Managed>
constexpr const char* kCapsuleName = kIsVersioned<Managed> ? "dltensor_versioned" : "dltensor";

}  // namespace sluice::python
