#pragma once

// Checks that streams, collectives and plans share. Each names the operand, what was expected and
// what came.

#include "sluice/runtime/stream.hpp"

namespace sluice {

void require_device(const char* operand, Device actual, Device expected);
void require_writable(const char* operand, const TensorView& view);

/// A vector or matrix on `device` whose rows are consecutive elements, do not overlap, and each
/// start on a multiple of `alignment` bytes.
void require_rows(const char* operand, const TensorView& view, Device device, int64_t alignment);

/// The two views share no element, however they interleave. Either may be left out.
void require_disjoint(const char* output_name, const TensorView& output, const char* input_name,
                      const TensorView& input);

void require_not_capturing(const char* call, const Stream& stream);

/// Whether two views share memory. It is exact for slices and permutations of one tensor. For
/// strides so unrelated that a short search cannot tell, it is true.
bool may_overlap(const TensorView& first, const TensorView& second);

}  // namespace sluice
