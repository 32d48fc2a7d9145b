#pragma once

// What importing and exporting DLPack tensors share.

#include <dlpack/dlpack.h>

#include <array>

#include "sluice/core/dtype.hpp"

namespace sluice::python {

struct DLPackType {
  DType dtype;
  DLDataTypeCode code;
};

inline constexpr auto kDLPackTypes = std::to_array<DLPackType>({
    {DType::BF16, kDLBfloat},
    {DType::F16, kDLFloat},
    {DType::F32, kDLFloat},
    {DType::F64, kDLFloat},
    {DType::E4M3, kDLFloat8_e4m3fn},
    {DType::E5M2, kDLFloat8_e5m2},
    {DType::E8M0, kDLFloat8_e8m0fnu},
    {DType::E2M1, kDLFloat4_e2m1fn},
    {DType::Bool, kDLBool},
    {DType::U8, kDLUInt},
    {DType::I8, kDLInt},
    {DType::U16, kDLUInt},
    {DType::I16, kDLInt},
    {DType::U32, kDLUInt},
    {DType::I32, kDLInt},
    {DType::U64, kDLUInt},
    {DType::I64, kDLInt},
});

template <class Managed>
constexpr bool kIsVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;

/// A capsule's name, until a consumer takes its tensor.
template <class Managed>
constexpr const char* kCapsuleName = kIsVersioned<Managed> ? "dltensor_versioned" : "dltensor";

}  // namespace sluice::python
