#pragma once

#include <iosfwd>

#include "sluice/core/handle.hpp"
#include "sluice/formats/matrix.hpp"
#include "sluice/runtime/stream.hpp"

namespace sluice {

namespace detail {
struct PackedState;
}

/// All about a weight W[N, K] that a plan depends on.
struct WeightSpec {
  WeightFormat format = WeightFormat::NVFP4;
  int64_t n = 0;
  int64_t k = 0;
  DType activation = DType::BF16;  ///< The type of the inputs that it multiplies.

  bool operator==(const WeightSpec&) const = default;
};

/// Prints it as in "nvfp4[4096, 576] for bf16".
std::ostream& operator<<(std::ostream& out, const WeightSpec& spec);

struct PackOptions {
  DType activation = DType::BF16;  ///< bf16 or f16.
};

/// An immutable weight on one device, in a layout that serves every row count.
class PackedWeight : public detail::Handle<const detail::PackedState> {
 public:
  using Handle::Handle;

  [[nodiscard]] const WeightSpec& spec() const;
  [[nodiscard]] Device device() const;
  [[nodiscard]] int64_t size_bytes() const;
};

/// Packs an NVFP4 or MXFP4 matrix whose parts are on the host or on the stream's device. Host
/// memory has been read when this returns; the rest happens in the stream's order. It allocates and
/// may compile, so it cannot be captured.
PackedWeight pack(const Stream& stream, const MatrixView& matrix, const PackOptions& options = {});

}  // namespace sluice
