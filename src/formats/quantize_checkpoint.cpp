#include <fnmatch.h>

#include <set>

#include "formats/conversion.hpp"
#include "formats/layer_roles.hpp"
#include "formats/layers.hpp"
#include "formats/matrix_parts.hpp"
#include "formats/quantization_config.hpp"
#include "formats/quantized_layout.hpp"

namespace sluice {
namespace {

const Convention& written_convention(WeightFormat format) {
  QuantizedLayout{format, 0, weight_span(format)}.validate(false);
  return *std::ranges::find_if(kQuantizedConventions, [&](const Convention& convention) {
    return convention.scheme == kCompressedTensors && convention.format == format;
  });
}

bool matches(const std::string& pattern, const std::string& layer) {
  return fnmatch(pattern.c_str(), layer.c_str(), 0) == 0;
}

class ModelQuantizer {
 public:
  ModelQuantizer(const Checkpoint& source, const std::filesystem::path& folder,
                 const QuantizeCheckpointOptions& options)
      : source_(source),
        options_(options),
        convention_(written_convention(options.format)),
        conversion_(source, folder, Sharding::AsSource) {}

  ConversionReport run() {
    require(source_.scheme() == "none", input_name(), ": already quantised (", source_.scheme(),
            "); dequantize it first to change its format");
    choose_layers();
    declare_in_config();
    ConversionReport report = conversion_.write(
        options_.progress, [&](const auto& layer, auto& writer) { write_layer(layer, writer); });
    report.kept = kept_;
    return report;
  }

 private:
  /// Layers that engines join into one matrix. They need one global scale.
  struct Group {
    std::vector<std::string> layers;
    std::optional<float> largest_magnitude;
  };

  [[nodiscard]] std::string input_name() const {
    return source_.files().size() == 1 ? source_.files()[0] : source_.folder();
  }

  [[nodiscard]] Dims shape_of(const std::string& layer) const {
    const std::vector<int64_t>& shape = source_.tensor_info(join_name(layer, "weight")).shape;
    return conversion_.is_transposed(layer) ? Dims{shape[1], shape[0]} : Dims{shape[0], shape[1]};
  }

  /// Empty for a layer that is to be quantised.
  [[nodiscard]] std::string reason_to_keep(const std::string& layer) const {
    if (const std::string_view role = protected_role(layer); !role.empty()) return concat(role);
    for (const std::string& pattern : options_.ignore) {
      if (matches(pattern, layer)) return "ignored";
    }
    const Dims shape = shape_of(layer);
    if (element_count(shape) == 0) return "empty";
    const int block = is_microscaled(options_.format) ? scale_block(options_.format) : 1;
    return shape[1] % block == 0 ? "" : concat("K is no multiple of ", block);
  }

  void choose_layers() {
    const std::vector<std::string> layers = source_.matrix_names();
    for (const std::string& pattern : options_.ignore) {
      require(std::ranges::any_of(layers, [&](const auto& name) { return matches(pattern, name); }),
              "ignore: no layer matches '", pattern, "'; try a pattern such as '*.down_proj'");
    }
    for (const std::string& layer : layers) {
      if (std::string reason = reason_to_keep(layer); !reason.empty()) {
        kept_.push_back({layer, std::move(reason)});
      } else {
        groups_[fusion_group(layer)].layers.push_back(layer);
        plan_layer(layer);
      }
    }
    require(!groups_.empty(), input_name(), ": no layer to quantise: ",
            kept_.empty() ? "expected bf16, f16 or f32 matrices named LAYER.weight"
                          : concat("every matrix is kept, such as '", kept_.back().name, "' (",
                                   kept_.back().reason, ")"));
  }

  /// Loaders cast float scales to the model's type, so they are chosen within it.
  [[nodiscard]] DType float_scale(const std::string& layer) const {
    return is_microscaled(options_.format) ? DType::F32 : source_.matrix(layer).codes.dtype;
  }

  void plan_layer(const std::string& layer) {
    const Dims shape = shape_of(layer);
    std::map<std::string, TensorInfo> tensors;
    const auto add = [&](const Part& part, const Dims& dims) {
      if (part.suffix.empty()) return;
      tensors[join_name(layer, part.suffix)] = make_tensor_info(part.dtype, dims);
    };
    const WeightFormat format = options_.format;
    Part scales = convention_.scales;
    if (!is_microscaled(format)) scales.dtype = float_scale(layer);
    add(convention_.codes, {shape[0], byte_size(code_dtype(format), shape[1])});
    add(scales, QuantizedLayout{format, shape[1], weight_span(format)}.scale_shape(shape[0]));
    add(convention_.global_scale, {1});
    conversion_.replace(layer, tensors);
  }

  void declare_in_config() {
    // A head that is tied to the embedding has no tensor, but loaders still see a linear layer.
    std::set<std::string> ignored = {"lm_head", ignore_entry("lm_head")};
    for (const KeptLayer& layer : kept_) ignored.insert(ignore_entry(layer.name));
    if (conversion_.config().is_null()) conversion_.config() = Json::object();
    set_quantization_config(conversion_.config(), convention_, {ignored.begin(), ignored.end()});
  }

  /// Calls `action`, and adds the file and tensor to its complaint about a NaN or infinity.
  template <class Action>
  auto naming_tensor(const std::string& layer, const Action& action) const {
    try {
      return action();
    } catch (const Error& error) {
      const std::string name = join_name(layer, "weight");
      fail_file(source_.files()[source_.tensor_info(name).file], "tensor '", excerpt(name),
                "': ", error.what());
    }
  }

  float shared_magnitude(Group& group) const {
    if (group.largest_magnitude) return *group.largest_magnitude;
    float largest = 0;
    for (const std::string& layer : group.layers) {
      conversion_.for_each_band(layer, [&](const MatrixView& band) {
        largest = std::max(largest, naming_tensor(layer, [&] { return largest_magnitude(band); }));
      });
    }
    return group.largest_magnitude.emplace(largest);
  }

  void write_layer(const std::string& layer, CheckpointWriter& writer) {
    const bool has_global_scale = !convention_.global_scale.suffix.empty();
    QuantizeOptions options{.scale_dtype = float_scale(layer)};
    if (has_global_scale)
      options.largest_magnitude = shared_magnitude(groups_[fusion_group(layer)]);
    MatrixView result;
    conversion_.for_each_band(layer, [&](MatrixView band) {
      if (conversion_.is_transposed(layer)) band.codes = transpose(band.codes);
      result = naming_tensor(layer, [&] { return quantize(band, options_.format, options); });
      writer.append(join_name(layer, convention_.codes.suffix), result.codes);
      writer.append(join_name(layer, convention_.scales.suffix), result.scales);
    });
    if (has_global_scale) {
      writer.append(join_name(layer, convention_.global_scale.suffix), result.global_scale);
    }
  }

  const Checkpoint& source_;
  const QuantizeCheckpointOptions& options_;
  const Convention& convention_;
  Conversion conversion_;
  std::map<std::string, Group> groups_;
  std::vector<KeptLayer> kept_;
};

}  // namespace

ConversionReport quantize_checkpoint(const Checkpoint& source, const std::filesystem::path& folder,
                                     const QuantizeCheckpointOptions& options) {
  return ModelQuantizer(source, folder, options).run();
}

}  // namespace sluice
