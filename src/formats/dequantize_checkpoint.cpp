#include <set>

#include "formats/banks.hpp"
#include "formats/config_schemes.hpp"
#include "formats/conversion.hpp"
#include "formats/host_matrix.hpp"
#include "formats/layers.hpp"
#include "formats/matrix_copy.hpp"
#include "formats/restacking.hpp"
#include "sluice/formats/quantize.hpp"

namespace sluice {
namespace {

/// Loaders cast every weight to the type that the config names.
void set_model_dtype(Json& config, DType dtype) {
  const char* torch_name = dtype == DType::BF16  ? "bfloat16"
                           : dtype == DType::F16 ? "float16"
                                                 : "float32";
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key)) config[key] = torch_name;
  }
}

void plan_plain_bank(Conversion& conversion, const std::string& name, DType dtype) {
  const Checkpoint& source = conversion.source();
  const BankInfo& bank = source.bank_info(name);
  const bool is_transposed = bank.stacked_tensors[0].ends_with(kBlocksSuffix);
  Dims shape{bank.experts, bank.n, bank.k};
  if (is_transposed) std::swap(shape[1], shape[2]);
  conversion.replace(bank.stacked_tensors, {{name, make_tensor_info(dtype, shape)}},
                     [&source, &bank, name, dtype, is_transposed](CheckpointWriter& writer) {
                       for (int64_t index = 0; index < bank.experts; ++index) {
                         const TensorView values = dequantize(source.expert(name, index), dtype);
                         writer.append(name, is_transposed ? transpose(values) : values);
                       }
                     });
}

void plan_plain_layer(Conversion& conversion, const std::string& layer, DType dtype) {
  const MatrixView matrix = conversion.source().matrix(layer);
  const bool is_transposed = conversion.is_transposed(layer);
  const std::string name = join_name(layer, "weight");
  Dims shape{matrix.n(), matrix.k()};
  if (is_transposed) std::swap(shape[0], shape[1]);
  conversion.replace(conversion.source().matrix_tensor_names(layer),
                     {{name, make_tensor_info(dtype, shape)}},
                     [&conversion, layer, name, dtype, is_transposed](CheckpointWriter& writer) {
                       conversion.for_each_band(layer, [&](const MatrixView& band) {
                         const TensorView values = dequantize(band, dtype);
                         writer.append(name, is_transposed ? transpose(values) : values);
                       });
                     });
}

}  // namespace

ConversionReport dequantize_checkpoint(const Checkpoint& source,
                                       const std::filesystem::path& folder,
                                       const DequantizeCheckpointOptions& options) {
  const DType dtype = options.dtype;
  require_plain_dtype(dtype);
  Conversion conversion(source, folder, Sharding::OneFile);
  if (!conversion.config().is_null()) erase_quantization_config(conversion.config());

  const Restacking restacking = take_restacking(conversion.source(), conversion.config());
  for (const ExpertStack& stack : restacking.joined) plan_split(conversion, stack);
  std::set<std::string> stacked;
  for (const ExpertStack& stack : restacking.split) {
    for (std::string& layer : plan_join(conversion, stack, dtype)) stacked.insert(std::move(layer));
  }

  ConversionReport report;
  for (const std::string& layer : source.matrix_names()) {
    if (!source.matrix(layer).scales.is_set()) continue;
    if (!stacked.contains(layer)) plan_plain_layer(conversion, layer, dtype);
    report.converted.push_back(layer);
    report.transposed += conversion.is_transposed(layer) ? 1 : 0;
  }
  for (const std::string& name : source.bank_names()) {
    const BankInfo& bank = source.bank_info(name);
    if (bank.stacked_tensors.empty() || is_plain(bank.format)) continue;
    plan_plain_bank(conversion, name, dtype);
    report.converted.push_back(name);
  }
  if (!report.converted.empty()) set_model_dtype(conversion.config(), dtype);
  report.size_bytes = conversion.write(options.progress);
  return report;
}

}  // namespace sluice
