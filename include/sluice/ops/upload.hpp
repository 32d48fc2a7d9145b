#pragma once

#include "sluice/formats/matrix.hpp"
#include "sluice/runtime/stream.hpp"

namespace sluice {

/// The same matrix on the stream's device, in the layout that it has. Parts on the host are copied,
/// and have been read when this returns; the others are shared. A global scale stays on its side,
/// as plans take one from either side. It allocates, so it cannot be captured.
MatrixView upload(const Stream& stream, const MatrixView& matrix);

}  // namespace sluice
