#pragma once

#include <iosfwd>
#include <optional>
#include <vector>

#include "sluice/core/handle.hpp"
#include "sluice/formats/matrix.hpp"
#include "sluice/runtime/stream.hpp"

namespace sluice {

namespace detail {
struct PackedState;
}

/// How the rows of a weight pair up as gates and the values that they multiply.
enum class Gating : uint8_t {
  None,
  Halves,       ///< The first N/2 rows are the gates.
  Interleaved,  ///< The even rows are.
};

/// All about a weight W[N, K] that a plan depends on.
struct WeightSpec {
  WeightFormat format = WeightFormat::NVFP4;
  int64_t n = 0;  ///< With gating, twice the width of the output.
  int64_t k = 0;
  DType activation = DType::BF16;  ///< The type of the inputs that it multiplies.
  Gating gating = Gating::None;
  int64_t group_size = 0;  ///< INT4 only.
  bool act_order = false;  ///< INT4 only: a group's columns are not consecutive.

  bool operator==(const WeightSpec&) const = default;
};

/// Prints it as in "nvfp4[4096, 576] for bf16".
std::ostream& operator<<(std::ostream& out, const WeightSpec& spec);

struct PackOptions {
  /// By default a plain weight's own type, else bf16. Quantised weights also take f16. The FP8
  /// formats take e4m3, and NVFP4 e2m1, for inputs quantised to the weight's format. The 4-bit
  /// formats take e4m3 for inputs in FP8 (W4A8).
  std::optional<DType> activation{};
  Gating gating = Gating::None;
};

/// A weight on one device, in an opaque layout that serves every row count.
class PackedWeight : public detail::Handle<const detail::PackedState> {
 public:
  using Handle::Handle;
  /// In memory of the caller's: u8 [packed_bytes()] on a 256-byte boundary (16 on the host), which
  /// holds the bytes() of such a weight, or zeros for repack() to fill.
  PackedWeight(const WeightSpec& spec, const TensorView& bytes);

  [[nodiscard]] const WeightSpec& spec() const;
  [[nodiscard]] Device device() const;
  [[nodiscard]] int64_t size_bytes() const;
  /// u8 [size_bytes]: all of it. A copy is valid for this version of Sluice and this kind of
  /// device.
  [[nodiscard]] const TensorView& bytes() const;
};

/// Packs a matrix whose parts are on the host or on the stream's device. Host memory has been read
/// when this returns; the rest happens in the stream's order, but a group_index on the device is
/// waited for. It allocates and may compile, so it cannot be captured.
PackedWeight pack(const Stream& stream, const MatrixView& matrix, const PackOptions& options = {});

/// Packs up to 8 matrices of one format and K as the consecutive rows of one: Q, K and V, or gate
/// and up. Each keeps its own scales.
PackedWeight pack(const Stream& stream, const std::vector<MatrixView>& matrices,
                  const PackOptions& options = {});

/// All about a bank of like weights that a plan depends on.
struct BankSpec {
  WeightSpec weight{};  ///< It has act-order if any of the matrices does.
  int64_t matrices = 0;

  bool operator==(const BankSpec&) const = default;
};

/// Prints it as in "128 x nvfp4[2048, 768] for bf16".
std::ostream& operator<<(std::ostream& out, const BankSpec& spec);

/// Weights of one spec on one device, among which kernels choose by index.
class PackedBank : public detail::Handle<const detail::PackedState> {
 public:
  using Handle::Handle;
  /// As PackedWeight's.
  PackedBank(const BankSpec& spec, const TensorView& bytes);

  [[nodiscard]] BankSpec spec() const;
  [[nodiscard]] Device device() const;
  [[nodiscard]] int64_t size_bytes() const;
  [[nodiscard]] const TensorView& bytes() const;
};

/// As pack(), for matrices of one format and shape, such as those of Checkpoint::bank. Each keeps
/// its own scales.
PackedBank pack_bank(const Stream& stream, const std::vector<MatrixView>& matrices,
                     const PackOptions& options = {});

/// Joins up to 8 banks, such as gates and ups: matrix i has the rows of matrix i of each in turn.
PackedBank pack_bank(const Stream& stream, const std::vector<std::vector<MatrixView>>& banks,
                     const PackOptions& options = {});

/// Room for any weight or bank of this spec.
int64_t packed_bytes(const WeightSpec& spec, Device device);
int64_t packed_bytes(const BankSpec& spec, Device device);

/// As pack(), but over a weight of the same spec, or over one matrix of a bank, in the stream's
/// order. Graphs that use it stay valid, and see the new values.
void repack(const Stream& stream, const PackedWeight& weight,
            const std::vector<MatrixView>& matrices);
void repack(const Stream& stream, const PackedBank& bank, int64_t index,
            const std::vector<MatrixView>& matrices);

/// The inverse of packing: writes the codes of `matrices`, which are on the stream's device. All
/// their other parts, on either side, are those that were packed. The caller keeps those, since
/// packing rounds some scales. A code under a scale of zero may come back as 0.
void unpack(const Stream& stream, const PackedWeight& weight,
            const std::vector<MatrixView>& matrices);
void unpack(const Stream& stream, const PackedBank& bank, int64_t index,
            const std::vector<MatrixView>& matrices);

}  // namespace sluice
