#pragma once

#include "formats/checkpoint_writer.hpp"

namespace sluice {

/// Whether the output keeps the source's division into files.
enum class Sharding : uint8_t { AsSource, OneFile };

/// What quantising and dequantising a model share. Tensors are copied, but for those of the layers
/// that are replaced.
class Conversion {
 public:
  using LayerWriter = std::function<void(const std::string& layer, CheckpointWriter& writer)>;

  Conversion(const Checkpoint& source, std::filesystem::path folder, Sharding sharding);

  /// The config to write: at first the source's, or null.
  Json& config() { return config_; }

  /// Whether the layer's plain weight is stored as [K, N].
  [[nodiscard]] bool is_transposed(const std::string& layer) const;

  /// Plans to write `tensors` in place of the layer's own.
  void replace(const std::string& layer, const std::map<std::string, TensorInfo>& tensors) {
    replace(layer, source_.matrix_tensor_names(layer), tensors);
  }
  /// The same for anything that is held in `old_names`.
  void replace(const std::string& layer, const std::vector<std::string>& old_names,
               const std::map<std::string, TensorInfo>& tensors);

  /// Calls `visit` with consecutive bands of a layer's rows, or with the whole of a transposed one.
  void for_each_band(const std::string& layer,
                     const std::function<void(const MatrixView&)>& visit) const;

  /// Writes the folder. `write_layer` supplies the planned tensors of each replaced layer.
  ConversionReport write(const ProgressCallback& progress, const LayerWriter& write_layer);

 private:
  [[nodiscard]] size_t shard_of(const std::string& tensor) const;

  Checkpoint source_;
  std::filesystem::path folder_;
  Sharding sharding_;
  Json config_;
  std::string model_type_;
  std::map<std::string, TensorInfo> copied_;
  std::map<std::string, TensorInfo> planned_;
  ConversionReport report_;
};

/// A transposed copy of a host matrix of whole-byte elements.
TensorView transpose(const TensorView& matrix);

}  // namespace sluice
