#include <set>

#include "formats/banks.hpp"
#include "formats/conversion.hpp"
#include "formats/host_matrix.hpp"
#include "formats/layers.hpp"
#include "formats/quantization_config.hpp"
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

bool is_written_transposed(const BankInfo& bank) {
  return bank.stacked_tensors[0].ends_with(kBlocksSuffix);
}

void write_bank(const Checkpoint& source, const std::string& name, DType dtype,
                CheckpointWriter& writer) {
  const BankInfo& bank = source.bank_info(name);
  for (int64_t index = 0; index < bank.experts; ++index) {
    const TensorView values = dequantize(source.expert(name, index), dtype);
    writer.append(name, is_written_transposed(bank) ? transpose(values) : values);
  }
}

}  // namespace

ConversionReport dequantize_checkpoint(const Checkpoint& source,
                                       const std::filesystem::path& folder,
                                       const DequantizeCheckpointOptions& options) {
  const DType dtype = options.dtype;
  require_plain_dtype(dtype);
  Conversion conversion(source, folder, Sharding::OneFile);
  if (!conversion.config().is_null()) erase_quantization_config(conversion.config());
  for (const std::string& layer : source.matrix_names()) {
    const MatrixView matrix = source.matrix(layer);
    if (!matrix.scales.is_set()) continue;
    Dims shape{matrix.n(), matrix.k()};
    if (conversion.is_transposed(layer)) std::swap(shape[0], shape[1]);
    conversion.replace(layer, {{join_name(layer, "weight"), make_tensor_info(dtype, shape)}});
    set_model_dtype(conversion.config(), dtype);
  }
  std::set<std::string> banks;
  for (const std::string& name : source.bank_names()) {
    const BankInfo& bank = source.bank_info(name);
    if (bank.stacked_tensors.empty() || is_plain(bank.format)) continue;
    Dims shape{bank.experts, bank.n, bank.k};
    if (is_written_transposed(bank)) std::swap(shape[1], shape[2]);
    conversion.replace(name, bank.stacked_tensors, {{name, make_tensor_info(dtype, shape)}});
    set_model_dtype(conversion.config(), dtype);
    banks.insert(name);
  }
  return conversion.write(options.progress, [&](const std::string& layer, auto& writer) {
    if (banks.erase(layer) > 0) return write_bank(source, layer, dtype, writer);
    conversion.for_each_band(layer, [&](const MatrixView& band) {
      const TensorView values = dequantize(band, dtype);
      writer.append(join_name(layer, "weight"),
                    conversion.is_transposed(layer) ? transpose(values) : values);
    });
  });
}

}  // namespace sluice
