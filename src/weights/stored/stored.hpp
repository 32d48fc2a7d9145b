#pragma once

// Matrices in their checkpoints' layouts, on their way to kernels.

#include "formats/matrix_parts.hpp"
#include "sluice/ops/upload.hpp"
#include "weights/stored/kernels/stored_matrix.cuh"

namespace sluice {

/// The two halves of upload(). The matrix must be valid, and on the host or the stream's device.
void require_uploadable(const Stream& stream, const MatrixView& matrix);
MatrixView upload_unchecked(const Stream& stream, MatrixView matrix);

/// A valid matrix of at most 2^30 rows and columns, for a kernel. Its parts are on the device; only
/// a global scale may be on the host, and goes by value.
device::StoredMatrix stored_matrix(const MatrixView& matrix);

/// A part that is contiguous, or has unit stride along its rows, as a matrix of bytes.
TensorView as_bytes(const TensorView& part);

/// Whether scales and whole fragments lie on their alignment, and each fragment under one scale.
bool has_whole_fragments(const MatrixView& source);

/// Whether every row of a matrix starts on a multiple of `alignment` bytes.
bool has_aligned_rows(const TensorView& view, int64_t alignment);

}  // namespace sluice
