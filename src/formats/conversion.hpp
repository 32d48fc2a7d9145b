#pragma once

#include "formats/checkpoint_writer.hpp"

namespace sluice {

/// Whether the output keeps the source's division into files.
enum class Sharding : uint8_t { AsSource, OneFile };

using BandVisitor = std::function<void(const MatrixView&)>;

/// What quantising and dequantising a model share. Tensors are copied, but for those that are
/// replaced.
class Conversion {
 public:
  using Step = std::function<void(CheckpointWriter& writer)>;

  Conversion(const Checkpoint& source, std::filesystem::path folder, Sharding sharding);

  [[nodiscard]] const Checkpoint& source() const { return source_; }
  /// The source's one file or its folder, for a message.
  [[nodiscard]] std::string input_name() const;
  /// The source's file that holds a tensor.
  [[nodiscard]] const std::filesystem::path& file_of(const std::string& tensor) const;

  /// The config to write: at first the source's, or null.
  Json& config() { return config_; }
  [[nodiscard]] const Json& config() const { return config_; }

  /// Whether the layer's plain weight is stored as [K, N].
  [[nodiscard]] bool is_transposed(const std::string& layer) const;

  /// Plans that `step` writes `tensors`, and that `old_names` are not copied.
  void replace(const std::vector<std::string>& old_names,
               const std::map<std::string, TensorInfo>& tensors, Step step);

  /// Calls `visit` with consecutive bands of a layer's rows, or with the whole of a transposed one.
  void for_each_band(const std::string& layer, const BandVisitor& visit) const;

  /// Writes the folder, and returns the bytes of all its tensors.
  int64_t write(const ProgressCallback& progress);

 private:
  [[nodiscard]] size_t shard_of(const std::string& tensor) const;

  Checkpoint source_;
  std::filesystem::path folder_;
  Sharding sharding_;
  Json config_;
  bool has_conv1d_ = false;
  std::map<std::string, TensorInfo> copied_;
  std::map<std::string, TensorInfo> planned_;
  std::vector<Step> steps_;
};

/// The matrix of a bf16, f16 or f32 tensor with two axes.
MatrixView plain_matrix(const TensorView& values);

}  // namespace sluice
