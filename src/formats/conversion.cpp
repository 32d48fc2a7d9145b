#include "formats/conversion.hpp"

#include <cstring>

#include "core/sizes.hpp"
#include "formats/host_matrix.hpp"
#include "formats/layer_roles.hpp"
#include "formats/model_files.hpp"

namespace sluice {

Conversion::Conversion(const Checkpoint& source, std::filesystem::path folder, Sharding sharding)
    : source_(source), folder_(std::move(folder)), sharding_(sharding) {
  std::error_code ignored;
  require(!std::filesystem::equivalent(source.folder(), folder_, ignored), folder_.string(),
          ": expected a new or empty folder, got the one that holds the input");
  if (!source.config_text().empty()) {
    config_ = parse_json_object(source.folder() / kConfigFile, source.config_text());
  }
  if (const Json& type = member(config_, "model_type"); type.is_string()) model_type_ = type;
  for (const std::string& name : source.tensor_names()) {
    (copied_[name] = source.tensor_info(name)).file = shard_of(name);
  }
}

bool Conversion::is_transposed(const std::string& layer) const {
  return is_conv1d(model_type_, layer);
}

size_t Conversion::shard_of(const std::string& tensor) const {
  return sharding_ == Sharding::AsSource ? source_.tensor_info(tensor).file : 0;
}

void Conversion::replace(const std::string& layer, const std::vector<std::string>& old_names,
                         const std::map<std::string, TensorInfo>& tensors) {
  for (const std::string& name : old_names) copied_.erase(name);
  for (const auto& [name, info] : tensors) {
    require(!copied_.contains(name), source_.folder().native(), ": tensor '", name,
            "' exists already and would be overwritten");
    (planned_[name] = info).file = shard_of(old_names[0]);
  }
  report_.converted.push_back(layer);
  report_.transposed += is_transposed(layer) ? 1 : 0;
}

void Conversion::for_each_band(const std::string& layer,
                               const std::function<void(const MatrixView&)>& visit) const {
  const MatrixView whole = source_.matrix(layer);
  if (whole.codes.size() == 0) return;
  const int64_t n = whole.n();
  const int64_t rows = round_up(ceil_div(kPieceBytes / sizeof(float), whole.k()), kFp8Block);
  const int64_t step = is_transposed(layer) ? n : rows;
  for (int64_t begin = 0; begin < n; begin += step) {
    // New views for each band, so that the pages of the last one leave memory.
    visit(slice_rows(source_.matrix(layer), begin, std::min(begin + step, n)));
  }
}

ConversionReport Conversion::write(const ProgressCallback& progress,
                                   const LayerWriter& write_layer) {
  planned_.insert(copied_.begin(), copied_.end());
  CheckpointWriter writer(source_, folder_, planned_, progress);
  for (const std::string& layer : report_.converted) write_layer(layer, writer);
  for (const auto& [name, info] : copied_) writer.copy(name);
  report_.size_bytes = writer.finish(config_);
  return report_;
}

TensorView transpose(const TensorView& matrix) {
  TensorView result = allocate_host_tensor(matrix.dtype, {matrix.shape[1], matrix.shape[0]});
  const int64_t width = byte_size(matrix.dtype, 1);
  const int64_t stride = width * matrix.strides[0];
  for (int64_t row = 0; row < result.shape[0]; ++row) {
    const uint8_t* from = row_start(matrix, 0) + row * width;
    uint8_t* to = row_start(result, row);
    for (int64_t i = 0; i < result.shape[1]; ++i) {
      std::memcpy(to + i * width, from + i * stride, width);
    }
  }
  return result;
}

}  // namespace sluice
