#pragma once

#include <set>

#include "weights.hpp"

namespace decoder {

using Names = std::vector<std::string>;
using Matrices = std::vector<sluice::MatrixView>;
using Ranges = std::vector<sluice::Range>;

bool has_format_of(const sluice::MatrixView& matrix, const sluice::MatrixView& other);

/// Brings a checkpoint's tensors to the device, and notes which were read.
class Reader {
 public:
  Reader(const sluice::Stream& stream, const sluice::Checkpoint& checkpoint, const Config& config,
         const sluice::Shard& shard = {});

  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] const sluice::Checkpoint& checkpoint() const { return checkpoint_; }
  [[nodiscard]] const sluice::Stream& stream() const { return stream_; }
  [[nodiscard]] const sluice::Shard& shard() const { return shard_; }
  /// Of the activations.
  [[nodiscard]] sluice::DType dtype() const { return dtype_; }
  /// What the names of the text model start with, such as "model.".
  [[nodiscard]] const std::string& root() const { return root_; }
  [[nodiscard]] std::string layer_prefix(size_t index) const;

  /// The first that some tensor's name starts with, or else the first of all.
  [[nodiscard]] std::string first_stored(const Names& prefixes) const;
  [[nodiscard]] bool has(const std::string& prefix) const;

  /// Layers with one input are joined, to be one GEMM. `rows` may give this rank's of each.
  [[nodiscard]] Linear linear(const Names& layers, bool has_bias = false,
                              sluice::Gating gating = sluice::Gating::None,
                              const Ranges& rows = {});
  /// From this rank's columns. Only the first rank has the bias.
  [[nodiscard]] Linear partial_linear(const std::string& layer, bool has_bias,
                                      sluice::Range columns);
  /// As linear(), with a GEMM for each run of one format, so that none has to be dequantised.
  [[nodiscard]] std::vector<Linear> linears_by_format(const Names& layers);
  /// Each projection's matrices of this rank's experts, on the host.
  [[nodiscard]] std::vector<Matrices> bank(const std::string& experts, const Names& projections,
                                           int64_t count);
  [[nodiscard]] sluice::PackedBank pack(std::vector<Matrices> bank, sluice::Gating gating) const;
  /// [this rank's experts, N], from one tensor or from one for each expert and projection.
  [[nodiscard]] sluice::TensorView bank_bias(const std::string& experts, const Names& projections,
                                             int64_t count);
  /// On the host.
  [[nodiscard]] sluice::MatrixView matrix(const std::string& layer);
  [[nodiscard]] sluice::MatrixView rows_of(const std::string& layer, sluice::Range rows);
  /// By default in the activations' type.
  [[nodiscard]] sluice::TensorView tensor(const std::string& name,
                                          std::optional<sluice::DType> dtype = {});
  /// Of a tensor of any shape that has so many.
  [[nodiscard]] std::vector<double> values(const std::string& name, int64_t count);
  /// In f32, from tensors that have equal shares of the shape.
  [[nodiscard]] sluice::TensorView floats(const Names& names, const sluice::Dims& shape);
  /// For tensors that a checkpoint may hold, and transformers does not use.
  void pass_over(const std::string& prefix);

  /// By default it takes the hidden rows.
  void require_rows(const std::string& layer, int64_t rows,
                    std::optional<int64_t> columns = {}) const;
  /// A tensor that nothing read means that this is another model than the config describes.
  void refuse_unread_tensors() const;

 private:
  void append_bias(const std::string& name, const sluice::Dims& shape, std::vector<double>& bias);
  [[nodiscard]] std::vector<double> values_of(const std::string& name) const;
  [[nodiscard]] bool affects_logits(const std::string& name) const;
  void note_read(const Names& names) { read_.insert(names.begin(), names.end()); }

  const sluice::Stream& stream_;
  const sluice::Checkpoint& checkpoint_;
  const Config& config_;
  sluice::Shard shard_;
  Names names_;
  std::string root_;
  sluice::DType dtype_;
  std::set<std::string> read_;
};

/// The halves of a layer, by the names that its family gives their tensors.
Mixer read_mixer(Reader& reader, const std::string& layer, const LayerConfig& own);
Mixer read_recurrent_mixer(Reader& reader, const std::string& layer,
                           const sluice::TensorView& norm);
FeedForward read_feed_forward(Reader& reader, const std::string& layer, const LayerConfig& own);

}  // namespace decoder
