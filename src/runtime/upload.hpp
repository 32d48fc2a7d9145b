#pragma once

#include "sluice/runtime/stream.hpp"

namespace sluice {

/// A contiguous copy, on the stream's device, of a host matrix of bytes. The source has been read
/// when this returns. Pageable memory goes through pinned buffers that several threads fill, since
/// one thread, as the driver would use, cannot keep the bus busy.
TensorView upload_rows(const Stream& stream, const TensorView& bytes);

}  // namespace sluice
