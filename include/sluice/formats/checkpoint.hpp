#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "sluice/formats/matrix.hpp"

namespace sluice {

/// A tensor as its file's header describes it, whether or not a TensorView can hold it.
struct TensorInfo {
  std::string dtype;  ///< As safetensors spells it, such as "F8_E4M3".
  std::vector<int64_t> shape;
  int64_t size_bytes = 0;
  size_t file = 0;  ///< An index into Checkpoint::files().
};

/// The scale that calibration chose for a layer's inputs: FP8's only one, or NVFP4's global one.
struct ActivationScale {
  float value = 1;
  GlobalScaleRule rule = GlobalScaleRule::Multiply;
};

/// The like matrices W[N, K] of all the experts of one projection.
struct BankInfo {
  WeightFormat format = WeightFormat::BF16;
  int64_t experts = 0;
  int64_t n = 0;
  int64_t k = 0;
  /// The tensors that hold all experts, codes first. None if each expert is a matrix of its own.
  std::vector<std::string> stacked_tensors{};
};

/// The weights of a model, memory-mapped from safetensors files. Copies share the mappings, and any
/// thread may read. Views are read-only, may be misaligned, and stay valid after the checkpoint is
/// gone. A view's pages leave memory with its last copy.
class Checkpoint {
 public:
  /// Opens a model folder, sharded or not, or one .safetensors file. A file named model.safetensors
  /// is read with the config beside it; any other stands alone. Reads headers, configs and little
  /// else. Throws InvalidFile or Io, naming the file and the cause.
  static Checkpoint open(const std::filesystem::path& path);

  /// Sorted.
  [[nodiscard]] std::vector<std::string> tensor_names() const;
  [[nodiscard]] bool has_tensor(std::string_view name) const;
  [[nodiscard]] const TensorInfo& tensor_info(std::string_view name) const;
  /// Throws Unsupported for a type or rank that a TensorView cannot describe.
  [[nodiscard]] TensorView tensor(std::string_view name) const;
  /// Any tensor, as u8 [size_bytes].
  [[nodiscard]] TensorView tensor_bytes(std::string_view name) const;

  /// Sorted names, without ".weight", of the quantised layers and of every plain weight with two
  /// axes. Embedding tables are among them.
  [[nodiscard]] std::vector<std::string> matrix_names() const;
  /// A valid host matrix, as stored. It has a group_index only if that is out of order.
  [[nodiscard]] MatrixView matrix(std::string_view layer) const;
  /// Nothing where activations are scaled as they come, or not quantised.
  [[nodiscard]] std::optional<ActivationScale> activation_scale(std::string_view layer) const;
  /// The tensors that hold a layer's weight, codes first, and the scales for its activations.
  [[nodiscard]] std::vector<std::string> matrix_tensor_names(std::string_view layer) const;

  /// Sorted. A bank has its experts' name without the index, as in "mlp.experts.up_proj".
  [[nodiscard]] std::vector<std::string> bank_names() const;
  [[nodiscard]] const BankInfo& bank_info(std::string_view bank) const;
  /// A valid host matrix. It is a copy only where the file holds it as [K, N].
  [[nodiscard]] MatrixView expert(std::string_view bank, int64_t index) const;
  /// All of them in order, for pack_bank().
  [[nodiscard]] std::vector<MatrixView> bank(std::string_view name) const;

  /// "modelopt", "compressed-tensors", "fp8", "awq", "gptq", "mxfp4", or "none" if no layer is
  /// quantised.
  [[nodiscard]] std::string_view scheme() const;
  /// The text of config.json; empty if there is none.
  [[nodiscard]] const std::string& config_text() const;
  /// The folder that holds the files.
  [[nodiscard]] const std::filesystem::path& folder() const;
  [[nodiscard]] const std::vector<std::filesystem::path>& files() const;

 private:
  struct State;
  explicit Checkpoint(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace sluice
