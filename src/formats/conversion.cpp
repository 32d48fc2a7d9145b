#include "formats/conversion.hpp"

#include "core/sizes.hpp"
#include "formats/host_matrix.hpp"
#include "formats/layers.hpp"
#include "formats/model_files.hpp"
#include "formats/model_traits.hpp"

namespace sluice {

Conversion::Conversion(const Checkpoint& source, std::filesystem::path folder, Sharding sharding)
    : source_(source), folder_(std::move(folder)), sharding_(sharding) {
  std::error_code ignored;
  require(!std::filesystem::equivalent(source.folder(), folder_, ignored), folder_.string(),
          ": expected a new or empty folder, got the one that holds the input");
  config_ = parse_config(source.folder(), source.config_text());
  has_conv1d_ = model_traits(config_).has_conv1d;
  for (const std::string& name : source.tensor_names()) {
    (copied_[name] = source.tensor_info(name)).file = shard_of(name);
  }
}

std::string Conversion::input_name() const {
  return source_.files().size() == 1 ? source_.files()[0] : source_.folder();
}

const std::filesystem::path& Conversion::file_of(const std::string& tensor) const {
  return source_.files()[source_.tensor_info(tensor).file];
}

bool Conversion::is_transposed(const std::string& layer) const {
  return has_conv1d_ && has_conv1d_name(layer);
}

size_t Conversion::shard_of(const std::string& tensor) const {
  return sharding_ == Sharding::AsSource ? source_.tensor_info(tensor).file : 0;
}

void Conversion::replace(const std::vector<std::string>& old_names,
                         const std::map<std::string, TensorInfo>& tensors, Step step) {
  for (const std::string& name : old_names) copied_.erase(name);
  for (const auto& [name, info] : tensors) {
    require(!copied_.contains(name) && !planned_.contains(name), source_.folder().native(),
            ": tensor '", name, "' exists already and would be overwritten");
    (planned_[name] = info).file = shard_of(old_names[0]);
  }
  steps_.push_back(std::move(step));
}

void Conversion::for_each_band(const std::string& layer, const BandVisitor& visit) const {
  const MatrixView whole = source_.matrix(layer);
  if (whole.codes.size() == 0) return;
  const int64_t n = whole.n();
  const int64_t rows = round_up(ceil_div(kCopyChunkBytes / sizeof(float), whole.k()), kFp8Block);
  const int64_t step = is_transposed(layer) ? n : rows;
  for (int64_t begin = 0; begin < n; begin += step) {
    // New views for each band, so that the pages of the last one leave memory.
    visit(slice_rows(source_.matrix(layer), begin, std::min(begin + step, n)));
  }
}

int64_t Conversion::write(const ProgressCallback& progress) {
  planned_.insert(copied_.begin(), copied_.end());
  CheckpointWriter writer(source_, folder_, planned_, progress);
  for (const Step& step : steps_) step(writer);
  for (const auto& [name, info] : copied_) writer.copy(name);
  return writer.finish(config_);
}

MatrixView plain_matrix(const TensorView& values) {
  require_plain_dtype(values.dtype);
  return {parse_weight_format(name(values.dtype)), values};
}

}  // namespace sluice
