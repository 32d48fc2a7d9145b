#include "formats/config_schemes.hpp"

#include <cctype>

#include "formats/mapped_file.hpp"
#include "formats/matrix_parts.hpp"

namespace sluice {
namespace {

bool equal_ignoring_case(const Json& value, std::string_view text) {
  const auto same = [](unsigned char x, unsigned char y) {
    return std::tolower(x) == std::tolower(y);
  };
  return value.is_string() && std::ranges::equal(value.get_ref<const std::string&>(), text, same);
}

/// The first of the keys that has a value, as later releases renamed them.
Json first_of(const Json& settings, std::initializer_list<std::string_view> keys,
              const Json& otherwise = {}) {
  for (const std::string_view key : keys) {
    if (const Json& value = member(settings, key); !value.is_null()) return value;
  }
  return otherwise;
}

Json fp8_block() { return Json::array({kFp8Block, kFp8Block}); }

class SettingsReader {
 public:
  explicit SettingsReader(const std::filesystem::path& file) : file_(file) {}

  Conventions read(const Json& settings, std::string_view default_method) && {
    const Json method = first_of(settings, {"quant_method"}, default_method);
    if (equal_ignoring_case(method, kCompressedTensors)) {
      read_compressed_tensors(settings);
    } else if (equal_ignoring_case(method, kFp8)) {
      read_fp8(settings);
    } else if (equal_ignoring_case(method, kAwq)) {
      read_awq(settings);
    } else if (equal_ignoring_case(method, kGptq)) {
      read_gptq(settings);
    } else if (method.is_string() && method.get<std::string>().starts_with(kModelOpt)) {
      read_modelopt(first_of(settings, {"quantization"}, settings));
    } else if (!equal_ignoring_case(method, kMxfp4)) {
      fail_file(file_,
                "unknown scheme: expected quant_method modelopt, compressed-tensors, fp8, awq, "
                "gptq or mxfp4, got ",
                describe(member(settings, "quant_method")));
    }
    return std::move(conventions_);
  }

 private:
  /// The scheme's conventions of that name: one at least.
  [[nodiscard]] Conventions find(std::string_view scheme, std::string_view key,
                                 const Json& value) const {
    Conventions found;
    std::string known;
    std::string_view previous;
    for (const Convention& convention : kQuantizedConventions) {
      if (convention.scheme != scheme) continue;
      if (equal_ignoring_case(value, convention.config_name)) found.push_back(convention);
      if (std::exchange(previous, convention.config_name) == convention.config_name) continue;
      known += concat(known.empty() ? "" : " or ", convention.config_name);
    }
    if (found.empty()) {
      fail_file(file_, "unknown ", scheme, " scheme: expected ", key, " ", known, ", got ",
                describe(value));
    }
    return found;
  }

  void add(const Convention& convention) {
    if (std::ranges::count(conventions_, convention) == 0) conventions_.push_back(convention);
  }

  /// A setting may be left out, but may not contradict the format.
  void require_setting(const Json& settings, std::string_view key, const Json& expected,
                       std::string_view format) const {
    const Json& value = member(settings, key);
    if (!value.is_null() && value != expected) {
      fail_file(file_, key, ": expected ", describe(expected), " for ", format, ", got ",
                describe(value));
    }
  }

  [[nodiscard]] int64_t group_size(const Json& value) const {
    if (value.is_null()) return 0;
    const bool is_size = value.is_number() && value >= -1 && value <= 1 << 30 && value != 0;
    if (!is_size || value != value.get<int64_t>()) {
      fail_file(file_, "group_size: expected -1 or 1 to 2^30, got ", describe(value));
    }
    return value.get<int64_t>();
  }

  void read_modelopt(const Json& settings) {
    if (!equal_ignoring_case(member(settings, "quant_algo"), "MIXED_PRECISION")) {
      return read_modelopt_group(settings);
    }
    for (const Json& layer : member(settings, "quantized_layers")) read_modelopt_group(layer);
  }

  void read_modelopt_group(const Json& group) {
    Json algorithm = member(group, "quant_algo");
    if (algorithm.is_null()) return;  // Only the KV cache is quantised.
    if (equal_ignoring_case(algorithm, "W4A16_NVFP4")) algorithm = "NVFP4";
    if (equal_ignoring_case(algorithm, "FP8_PER_CHANNEL_PER_TOKEN")) algorithm = "FP8";
    const Convention convention = find(kModelOpt, "quant_algo", algorithm).front();
    if (convention.format != WeightFormat::FP8) {
      require_setting(group, "group_size", scale_block(convention.format), convention.config_name);
    }
    add(convention);
  }

  void read_compressed_tensors(const Json& settings) {
    if (!member(settings, "transform_config").empty()) {
      fail_file(file_, "unknown scheme: the weights are rotated by a transform_config");
    }
    const Json& sparsity = member(member(settings, "sparsity_config"), "format");
    if (!sparsity.is_null() && sparsity != "dense") {
      fail_file(file_, "unknown scheme: the weights are stored sparse, as ", describe(sparsity));
    }
    const Json& shared_format = member(settings, "format");
    const Json& groups = member(settings, "config_groups");
    if (groups.empty() && !shared_format.is_null() && shared_format != "dense") {
      conventions_ = find(kCompressedTensors, "format", shared_format);
    }
    for (const Json& group : groups) {
      const Json& weights = member(group, "weights");
      if (group.is_object() && weights.is_null()) continue;  // Only activations are quantised.
      const bool has_own = shared_format.is_null() || shared_format == "mixed-precision";
      read_weights(has_own ? member(group, "format") : shared_format, weights);
    }
  }

  /// One of compressed-tensors' groups.
  void read_weights(const Json& format, const Json& weights) {
    // Weight-only FP8, and all early FP8, has the name that INT8 has too.
    const Conventions found = find(kCompressedTensors, "format",
                                   format == "naive-quantized" ? Json("float-quantized") : format);
    const Json& strategy = member(weights, "strategy");
    const bool has_blocks = strategy == "block" || strategy == "group";
    Convention convention = has_blocks ? found.back() : found.front();
    Json expected = weight_settings(convention.format);
    if (convention.format == WeightFormat::FP8Block && strategy == "group") {
      expected["group_size"] = kFp8Block;
    }
    if (convention.format == WeightFormat::INT4) {
      expected = {{"num_bits", 4}, {"type", "int"}};
      if (strategy != "channel") expected["strategy"] = "group";
      convention.group_size =
          strategy == "channel" ? Convention::kWholeRow : group_size(member(weights, "group_size"));
      convention.zeros.optional = member(weights, "symmetric") != false;
      const Json& order = member(weights, "actorder");
      convention.group_index.optional = order != "group" && order != "dynamic" && order != true;
    }
    for (const auto& [key, value] : expected.items()) {
      require_setting(weights, key, value, convention.config_name);
    }
    add(convention);
  }

  void read_fp8(const Json& settings) {
    require_setting(settings, "fmt", "e4m3", kFp8);
    require_setting(settings, "weight_block_size", fp8_block(), kFp8);
    require_setting(settings, "expert_dtype", "fp8", kFp8);
    conventions_ =
        find(kFp8, "", member(settings, "weight_block_size").is_null() ? "tensor" : "block");
  }

  void read_awq(const Json& settings) {
    const Json version = first_of(settings, {"version", "checkpoint_format", "format"}, "gemm");
    Convention convention = find(kAwq, "version", version).front();
    require_setting(settings, "bits", 4, kAwq);
    require_setting(settings, "w_bit", 4, kAwq);
    if (equal_ignoring_case(member(settings, "backend"), "llm-awq")) {
      fail_file(file_, "backend: expected AutoAWQ's layout, got that of llm-awq");
    }
    convention.group_size = group_size(first_of(settings, {"group_size", "q_group_size"}));
    add(convention);
  }

  void read_gptq(const Json& settings) {
    require_setting(settings, "is_marlin_format", false, kGptq);
    require_setting(settings, "pack_dtype", "int32", kGptq);
    const Json format = first_of(settings, {"checkpoint_format", "format"}, "gptq");
    const auto add_group = [&](const Json& overrides) {
      const auto setting = [&](std::string_view key) {
        return first_of(overrides, {key}, member(settings, key));
      };
      require_setting(overrides, "bits", 4, kGptq);
      Convention convention = find(kGptq, "checkpoint_format", format).front();
      convention.group_size = group_size(setting("group_size"));
      convention.group_index.optional =
          setting("desc_act") != true || convention.group_size == Convention::kWholeRow;
      // Overrides are not matched with layers, so only what holds for all of them counts.
      convention.symmetric =
          member(settings, "sym") == true &&
          std::ranges::none_of(member(settings, "dynamic"),
                               [](const Json& each) { return member(each, "sym") == false; });
      add(convention);
    };
    add_group(settings);
    for (const Json& overrides : member(settings, "dynamic")) add_group(overrides);
  }

  const std::filesystem::path& file_;
  Conventions conventions_;
};

}  // namespace

Conventions read_settings(const std::filesystem::path& file, const Json& settings,
                          std::string_view default_method) {
  return SettingsReader(file).read(settings, default_method);
}

Json weight_settings(WeightFormat format) {
  Json settings = {
      {"num_bits", bit_width(code_dtype(format))}, {"type", "float"}, {"symmetric", true}};
  if (is_microscaled(format)) settings["group_size"] = scale_block(format);
  if (format == WeightFormat::FP8Block) settings["block_structure"] = fp8_block();
  return settings;
}

}  // namespace sluice
