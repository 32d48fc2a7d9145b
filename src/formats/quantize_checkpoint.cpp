#include <set>

#include "formats/banks.hpp"
#include "formats/config_schemes.hpp"
#include "formats/layers.hpp"
#include "formats/quantization_plan.hpp"
#include "formats/quantized_layout.hpp"
#include "formats/unscaled_nvfp4.hpp"

namespace sluice {
namespace {

/// Lists tensors that are no layer's weight once they hold this much of a model between them.
constexpr double kShareWorthListing = 0.01;

ConversionReport report_plan(const Conversion& conversion, const QuantizationPlan& plan) {
  ConversionReport report;
  report.scheme = written_method(plan);
  report.transformers_obstacle = plan.transformers_obstacle;
  std::set<std::string> listed;
  double quantized = 0;
  for (const PlainLayer& layer : plan.layers) {
    if (layer.is_quantized()) quantized += static_cast<double>(layer.n * layer.k);
    if (!listed.insert(layer.tensor).second) continue;
    if (layer.is_quantized()) {
      report.converted.push_back(layer.source_name());
      report.transposed += conversion.is_transposed(layer.name) ? 1 : 0;
    } else {
      report.kept.push_back({layer.source_name(), layer.reason_to_keep});
    }
  }
  double total = 0;
  double unlisted = 0;
  std::vector<KeptLayer> others;
  for (const auto& [name, shape] : plain_tensor_shapes(conversion.source())) {
    double count = 1;
    for (const int64_t extent : shape) count *= static_cast<double>(extent);
    total += count;
    if (shape.size() < 2 || listed.contains(name)) continue;
    unlisted += count;
    others.push_back({name, "not known as a linear layer or as experts"});
  }
  if (unlisted >= kShareWorthListing * total) {
    report.kept.insert(report.kept.end(), others.begin(), others.end());
  }
  report.quantized_share = quantized / total;
  return report;
}

/// Adds to a conversion the steps that write a plan's tensors.
class ModelQuantizer {
 public:
  ModelQuantizer(Conversion& conversion, const QuantizationPlan& plan)
      : conversion_(conversion), plan_(plan) {}

  void add_steps() {
    std::set<std::string> quantized;
    for (const PlainLayer& layer : plan_.layers) {
      if (!layer.is_quantized()) continue;
      const bool is_first_of_tensor = quantized.insert(layer.tensor).second;
      if (plan_.scheme != WrittenScheme::GptOssBlocks) {
        add_layer(layer);
      } else if (is_first_of_tensor) {
        add_gpt_oss_blocks(layer);
      }
    }
    for (const ExpertStack& stack : plan_.restacking.split) {
      if (!quantized.contains(stack.tensor)) plan_split(conversion_, stack);
    }
    for (const ExpertStack& stack : plan_.restacking.joined) {
      plan_join(conversion_, stack, DType::BF16);
    }
  }

 private:
  /// Layers that engines join into one matrix. They need one global scale.
  struct Group {
    std::vector<const PlainLayer*> layers;
    std::optional<float> largest_magnitude;
  };

  /// Under compressed-tensors, loaders cast float scales to the model's type.
  [[nodiscard]] DType float_scale(const PlainLayer& layer) const {
    return is_microscaled(plan_.format) || plan_.scheme != WrittenScheme::CompressedTensors
               ? DType::F32
               : conversion_.source().tensor(layer.tensor).dtype;
  }

  [[nodiscard]] Dims scale_shape(const PlainLayer& layer) const {
    const WeightFormat format = plan_.format;
    const Dims shape = QuantizedLayout{format, layer.k, weight_span(format)}.scale_shape(layer.n);
    if (plan_.scheme != WrittenScheme::ModelOpt || is_microscaled(format)) return shape;
    return scaling(format) == Scaling::Row ? Dims{shape[0]} : Dims{shape[0], 1, shape[1], 1};
  }

  void add_layer(const PlainLayer& layer) {
    std::map<std::string, TensorInfo> tensors;
    const auto add = [&](const Part& part, const Dims& dims) {
      if (part.suffix.empty()) return;
      tensors[join_name(layer.name, part.suffix)] = make_tensor_info(part.dtype, dims);
    };
    Convention convention = written_convention(plan_);
    if (!is_microscaled(plan_.format)) convention.scales.dtype = float_scale(layer);
    add(convention.codes, {layer.n, byte_size(code_dtype(plan_.format), layer.k)});
    add(convention.scales, scale_shape(layer));
    add(convention.global_scale, plan_.scheme == WrittenScheme::ModelOpt ? Dims{} : Dims{1});
    groups_[fusion_group(layer.name)].layers.push_back(&layer);
    conversion_.replace({layer.tensor}, tensors,
                        [this, &layer](CheckpointWriter& writer) { write_layer(layer, writer); });
  }

  /// For the whole stack that `layer` is in.
  void add_gpt_oss_blocks(const PlainLayer& layer) {
    const ExpertStack stack = layer.stack->undivided();
    const std::string blocks = concat(stack.tensor, kBlocksSuffix);
    const std::string scales = concat(stack.tensor, "_scales");
    const int64_t groups = stack.k / scale_block(WeightFormat::MXFP4);
    conversion_.replace(
        {stack.tensor},
        {{blocks, make_tensor_info(DType::U8, {stack.experts, stack.n, groups, 16})},
         {scales, make_tensor_info(DType::U8, {stack.experts, stack.n, groups})}},
        [this, &layer, stack, blocks, scales](CheckpointWriter& writer) {
          for (int64_t expert = 0; expert < stack.experts; ++expert) {
            const MatrixView result = naming_tensor(conversion_, layer, [&] {
              return quantize(plain_matrix(stack.read(conversion_.source(), expert, 0)),
                              WeightFormat::MXFP4);
            });
            writer.append(blocks, result.codes);
            writer.append(scales, result.scales);
          }
        });
  }

  float shared_magnitude(Group& group) const {
    if (group.largest_magnitude) return *group.largest_magnitude;
    float largest = 0;
    for (const PlainLayer* layer : group.layers) {
      for_each_plain_band(conversion_, *layer, [&](const MatrixView& band) {
        largest = std::max(
            largest, naming_tensor(conversion_, *layer, [&] { return largest_magnitude(band); }));
      });
    }
    return group.largest_magnitude.emplace(largest);
  }

  void write_layer(const PlainLayer& layer, CheckpointWriter& writer) {
    const Convention convention = written_convention(plan_);
    const bool has_global_scale = !convention.global_scale.suffix.empty();
    const bool is_unscaled = plan_.has_unscaled_experts && !layer.bank.empty();
    QuantizeOptions options{.scale_dtype = float_scale(layer)};
    if (has_global_scale && !is_unscaled) {
      options.largest_magnitude = shared_magnitude(groups_[fusion_group(layer.name)]);
    }
    MatrixView result;
    for_each_plain_band(conversion_, layer, [&](const MatrixView& band) {
      result = naming_tensor(conversion_, layer, [&] {
        return is_unscaled ? quantize_unscaled_nvfp4(band) : quantize(band, plan_.format, options);
      });
      writer.append(join_name(layer.name, convention.codes.suffix), result.codes);
      writer.append(join_name(layer.name, convention.scales.suffix), result.scales);
    });
    if (!has_global_scale) return;
    float& global_scale = *static_cast<float*>(result.global_scale.data);
    if (convention.global_scale_rule != result.global_scale_rule) global_scale = 1 / global_scale;
    writer.append(join_name(layer.name, convention.global_scale.suffix), result.global_scale);
  }

  Conversion& conversion_;
  const QuantizationPlan& plan_;
  std::map<std::string, Group> groups_;
};

}  // namespace

ConversionReport quantize_checkpoint(const Checkpoint& source, const std::filesystem::path& folder,
                                     const QuantizeCheckpointOptions& options) {
  QuantizedLayout{options.format, 0, weight_span(options.format)}.validate(false);
  Conversion conversion(source, folder, Sharding::AsSource);
  require(source.scheme() == "none", conversion.input_name(), ": already quantised (",
          source.scheme(), "); dequantize it first to change its format");
  // Planning may read most of the model, so a bad folder is refused first.
  static_cast<void>(OutputFolder(folder));
  const QuantizationPlan plan = plan_quantization(conversion, options);
  ModelQuantizer quantizer(conversion, plan);
  quantizer.add_steps();

  Json& config = conversion.config();
  if (config.is_null()) config = Json::object();
  erase_quantization_config(config);
  config["quantization_config"] = written_settings(plan);
  record_restacking(config, plan.restacking);

  ConversionReport report = report_plan(conversion, plan);
  report.size_bytes = conversion.write(options.progress);
  return report;
}

}  // namespace sluice
