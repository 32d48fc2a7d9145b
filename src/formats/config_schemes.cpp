#include "formats/config_schemes.hpp"

#include <cctype>

#include "formats/known_settings.hpp"
#include "formats/matrix_parts.hpp"

namespace sluice {
namespace {

namespace known = known_settings;

Json block_shape(int rows, int columns) { return Json::array({rows, columns}); }

/// The scheme's conventions of that name: one at least.
Conventions find_conventions(const Settings& settings, std::string_view scheme,
                             std::string_view key, const Json& name) {
  Conventions found;
  std::vector<std::string_view> names;
  for (const Convention& convention : kQuantizedConventions) {
    if (convention.scheme != scheme) continue;
    if (is_same_setting(name, convention.config_name)) found.push_back(convention);
    if (std::ranges::count(names, convention.config_name) == 0) {
      names.push_back(convention.config_name);
    }
  }
  if (!found.empty()) return found;
  std::string expected;
  for (const std::string_view each : names) {
    expected += concat(expected.empty() ? "" : " or ", each);
  }
  fail_file(settings.file(), "unknown ", scheme, " scheme: expected ", key, " ", expected, ", got ",
            describe(name));
}

/// 0 if the settings give none.
int64_t stated_group_size(const Settings& settings) {
  const Json value = settings.value({"group_size", "q_group_size"});
  if (value.is_null()) return 0;
  const bool is_size = value.is_number() && value >= -1 && value <= 1 << 30 && value != 0;
  if (!is_size || value != value.get<int64_t>()) {
    settings.refuse("group_size", "expected -1 or 1 to 2^30, got ", describe(value));
  }
  return value.get<int64_t>();
}

/// A model's settings, then each override for some of its layers.
std::vector<Settings> with_overrides(const Settings& settings, std::string_view key) {
  std::vector<Settings> all;
  if (settings[key] != false) all = settings.section(key).sections();
  all.insert(all.begin(), settings);
  return all;
}

/// auto-round lists the layers that it left alone as having 16 bits.
bool is_left_plain(const Settings& overrides) {
  return overrides["bits"] == 16 || overrides["bits"] == 32;
}

void require_known_group(const Settings& group) {
  group.require_known({known::kGroup});
  for (const char* key : {"weights", "input_activations", "output_activations"}) {
    group.section(key).require_known({known::kRounding});
  }
}

class SchemeReader {
 public:
  Conventions read(const Settings& settings, std::string_view method) && {
    if (settings["kv_cache_scheme"].is_object()) {
      settings.section("kv_cache_scheme").require_known({known::kRounding});
    }
    if (method == kCompressedTensors) {
      read_compressed_tensors(settings);
    } else if (method == kFp8 || method == kMxfp8) {
      read_fp8(settings, method);
    } else if (method == kAwq || method == kGptq) {
      read_int4(settings, method);
    } else if (method == kAutoRound) {
      read_auto_round(settings);
    } else if (method == kModelOpt) {
      read_modelopt(settings);
    } else if (method == kMxfp4) {
      settings.require_known({known::kOrigin, known::kTargets});
    } else {
      fail_file(settings.file(),
                "unknown scheme: expected quant_method modelopt, compressed-tensors, fp8, mxfp8, "
                "awq, gptq, auto-round or mxfp4, got ",
                describe(settings["quant_method"]));
    }
    return std::move(conventions_);
  }

 private:
  void add(const Convention& convention) {
    if (std::ranges::count(conventions_, convention) == 0) conventions_.push_back(convention);
  }

  void add_all(const Conventions& conventions) {
    for (const Convention& convention : conventions) add(convention);
  }

  void read_modelopt(const Settings& outer) {
    // hf_quant_config.json has the settings one level down.
    for (const Settings& settings : {outer, outer.section("quantization")}) {
      settings.require_known({known::kOrigin, known::kTargets, known::kKvCache, known::kModelOptTop,
                              known::kModelOptLayer});
      if (!is_same_setting(settings["quant_algo"], "MIXED_PRECISION")) {
        read_modelopt_layer(settings);
      }
      for (const Settings& layer : settings.section("quantized_layers").sections()) {
        layer.require_known({known::kModelOptLayer});
        read_modelopt_layer(layer);
      }
      // These repeat quant_algo in compressed-tensors' terms.
      for (const Settings& group : settings.section("config_groups").sections()) {
        require_known_group(group);
        const Settings weights = group.section("weights");
        weights.require_one_of("type", {"float"}, kModelOpt);
        weights.require_one_of("symmetric", {true}, kModelOpt);
        weights.require_one_of("block_structure", {block_shape(kFp8Block, kFp8Block)}, kModelOpt);
      }
    }
  }

  void read_modelopt_layer(const Settings& layer) {
    Json algorithm = layer["quant_algo"];
    if (algorithm.is_null()) return;  // Only the KV cache is quantised.
    // These differ only in their activations, or in how many scales they have.
    for (const auto& [variant, stored_as] : {std::pair{"W4A16_NVFP4", "NVFP4"},
                                             {"W4A16_MXFP4", "MXFP4"},
                                             {"W4A8_MXFP4_FP8", "MXFP4"},
                                             {"FP8_PER_CHANNEL_PER_TOKEN", "FP8"}}) {
      if (is_same_setting(algorithm, variant)) algorithm = stored_as;
    }
    const Conventions found = find_conventions(layer, kModelOpt, "quant_algo", algorithm);
    const Convention& first = found.front();
    if (scaling(first.format) != Scaling::Row) {
      layer.require_one_of("group_size", {scale_block(first.format)}, first.config_name);
    }
    layer.require_one_of("has_zero_point", {false}, first.config_name);
    layer.require_one_of("pre_quant_scale", {false}, first.config_name);
    add_all(found);
  }

  void read_compressed_tensors(const Settings& settings) {
    settings.require_known(
        {known::kOrigin, known::kTargets, known::kKvCache, known::kCompressedTensorsTop});
    const Settings sparsity = settings.section("sparsity_config");
    sparsity.require_one_of("format", {"dense"}, "weights that are not stored sparse");
    sparsity.require_known({known::kSparsity});

    const Json& shared_format = settings["format"];
    const Settings groups = settings.section("config_groups");
    if (groups.is_empty() && !shared_format.is_null() && shared_format != "dense") {
      add_all(find_conventions(settings, kCompressedTensors, "format", shared_format));
    }
    for (const std::string& name : groups.keys()) {
      if (groups[name].is_array()) {  // The targets of a preset, which the tensors describe.
        read_compressed_weights(shared_format, {settings.file(), Json()});
        continue;
      }
      const Settings group = groups.section(name);
      require_known_group(group);
      if (!group.has("weights")) continue;  // Only activations are quantised.
      read_compressed_weights(group.value({"format"}, shared_format), group.section("weights"));
    }
  }

  void read_compressed_weights(const Json& format, const Settings& weights) {
    // Weight-only FP8, and all early FP8, has the name that INT8 has too.
    const Conventions found =
        find_conventions(weights, kCompressedTensors, "format",
                         format == "naive-quantized" ? Json("float-quantized") : format);
    const Json& strategy = weights["strategy"];
    const bool is_grouped = is_same_setting(strategy, "group");
    Convention convention =
        is_grouped || is_same_setting(strategy, "block") ? found.back() : found.front();
    const std::string_view name = convention.config_name;
    if (has_groups(convention.format)) return read_packed_int4(convention, weights);

    const Json expected = weight_settings(convention.format);
    for (const auto& item : expected.items())
      weights.require_one_of(item.key(), {item.value()}, name);
    switch (scaling(convention.format)) {
      case Scaling::None:
      case Scaling::Group: break;
      case Scaling::Row:
      case Scaling::Block:
        weights.require_one_of("strategy", {"tensor", "channel", "block", "group"}, name);
        if (is_grouped) weights.require_one_of("group_size", {kFp8Block}, name);
        break;
      case Scaling::NV:
        weights.require_one_of("strategy", {"tensor_group", "group"}, name);
        weights.require_one_of("scale_dtype", {"torch.float8_e4m3fn", "float8_e4m3fn"}, name);
        break;
      case Scaling::MX:
        weights.require_one_of("strategy", {"group", "tensor_group"}, name);
        weights.require_one_of("scale_dtype", {"torch.uint8", "uint8", "torch.float8_e8m0fnu"},
                               name);
        break;
    }
    add(convention);
  }

  void read_packed_int4(Convention convention, const Settings& weights) {
    const std::string_view name = convention.config_name;
    weights.require_one_of("num_bits", {4}, name);
    weights.require_one_of("type", {"int"}, name);
    weights.require_one_of("strategy", {"group", "channel"}, name);
    weights.require_one_of("actorder", {"weight", "static", "group", "dynamic", true, false}, name);
    convention.group_size = is_same_setting(weights["strategy"], "channel")
                                ? Convention::kWholeRow
                                : stated_group_size(weights);
    convention.zeros.optional = weights.flag("symmetric", true);
    const Json& order = weights["actorder"];
    convention.group_index.optional =
        !is_same_setting(order, "group") && !is_same_setting(order, "dynamic") && order != true;
    add(convention);
  }

  void read_fp8(const Settings& settings, std::string_view method) {
    settings.require_known({known::kOrigin, known::kTargets, known::kKvCache, known::kFp8Top,
                            known::kAutoRoundTop, known::kAutoRoundLayer, known::kAutoRoundTuning});
    settings.require_one_of("fmt", {"e4m3", "e4m3fn", "float8_e4m3fn", "torch.float8_e4m3fn"},
                            kFp8);
    settings.require_one_of("scale_fmt", {"float", "ue8m0", "e8m0"}, kFp8);
    settings.require_one_of("expert_dtype", {"fp8"}, kFp8);
    settings.require_one_of("store_dtype", {"fp8"}, kFp8);
    settings.require_one_of("bits", {8}, kFp8);
    settings.require_one_of("sym", {true}, kFp8);
    for (const Settings& overrides : settings.section("extra_config").sections()) {
      overrides.require_known({known::kAutoRoundLayer});
      if (!is_left_plain(overrides)) overrides.require_one_of("bits", {8}, kFp8);
    }
    const Json microscaled = block_shape(1, scale_block(WeightFormat::MXFP8));
    settings.require_one_of(
        "weight_block_size",
        {block_shape(kFp8Block, kFp8Block), block_shape(1, kFp8Block), microscaled}, kFp8);

    const auto add_named = [&](const char* name) {
      add_all(find_conventions(settings, kFp8, "", name));
    };
    const Json& block = settings["weight_block_size"];
    if (block == microscaled || (block.is_null() && method == kMxfp8)) return add_named("mxfp8");
    if (block.is_null()) add_named("tensor");
    // With no word of blocks, transformers takes them to be 128x128, and vLLM to be none.
    if (!block.is_null() || !settings.mentions("weight_block_size")) add_named("block");
  }

  /// GPTQ or AWQ. GPTQModel and transformers write the same keys for both.
  void read_int4(const Settings& settings, std::string_view scheme) {
    settings.require_known({known::kOrigin, known::kTargets, known::kKvCache, known::kInt4Top,
                            known::kInt4Layer, known::kInt4Calibration, known::kInt4Kernels,
                            known::kAutoRoundLayer, known::kAutoRoundTuning});
    settings.require_one_of("method", {scheme}, scheme);
    if (is_same_setting(settings["backend"], "llm-awq")) {
      settings.refuse("backend", "expected AutoAWQ's layout, got that of llm-awq");
    }
    const bool is_awq = scheme == kAwq;
    const auto layout_of = [](const Settings& group, const Json& otherwise) {
      return group.value({"version", "checkpoint_format", "format"}, otherwise);
    };
    const Json layout = layout_of(settings, is_awq ? "gemm" : "gptq");
    const Convention convention =
        find_conventions(settings, scheme, is_awq ? "version" : "checkpoint_format", layout)
            .front();

    const std::vector<Settings> groups = with_overrides(settings, "dynamic");
    for (const Settings& overrides : std::span(groups).subspan(1)) {
      overrides.require_known({known::kInt4Layer, known::kInt4Calibration, known::kAutoRoundLayer});
      for (const char* key : {"version", "checkpoint_format", "format"}) {
        overrides.require_one_of(key, {layout}, "every layer of one model");
      }
    }
    add_int4_groups(convention, groups);
  }

  /// `groups` are a model's settings and their overrides.
  void add_int4_groups(const Convention& stored, std::span<const Settings> groups) {
    const Settings& model = groups.front();
    const bool is_gptq = stored.scheme == kGptq;
    // Overrides are not matched with layers, so only what holds for all of them counts.
    const bool is_symmetric =
        model.flag("sym", false) &&
        std::ranges::all_of(groups, [](const Settings& group) { return group.flag("sym", true); });
    for (const Settings& group : groups) {
      if (&group != &model && is_left_plain(group)) continue;
      for (const char* key : {"bits", "w_bit", "wbits"}) {
        group.require_one_of(key, {4}, stored.scheme);
      }
      group.require_one_of("data_type", {"int", "int_sym", "int_asym"}, stored.scheme);
      // auto-round packs the zeros in another way when it quantises activations too.
      group.require_one_of("act_bits", {16, 32}, stored.scheme);
      group.require_one_of("pack_dtype", {"int32", "torch.int32"}, stored.scheme);
      group.require_one_of("is_marlin_format", {false}, stored.scheme);
      group.require_one_of("awq_gemm_checkpoint", {false}, stored.scheme);

      Convention convention = stored;
      convention.group_size = stated_group_size(group);
      if (convention.group_size == 0) convention.group_size = stated_group_size(model);
      if (is_gptq) {
        convention.group_index.optional = !group.flag("desc_act", model.flag("desc_act", false)) ||
                                          convention.group_size == Convention::kWholeRow;
        convention.symmetric = is_symmetric;
      }
      add(convention);
    }
  }

  /// auto-round has no layout of its own: `packing_format` says whose it wrote.
  void read_auto_round(const Settings& settings) {
    settings.require_known({known::kOrigin, known::kTargets, known::kKvCache, known::kAutoRoundTop,
                            known::kAutoRoundLayer, known::kAutoRoundTuning,
                            known::kInt4Calibration});
    const std::vector<Settings> groups = with_overrides(settings, "extra_config");
    for (const Settings& overrides : std::span(groups).subspan(1)) {
      overrides.require_known({known::kAutoRoundLayer});
    }
    // Early releases kept it in `backend`, which now chooses a kernel.
    const char* key = settings.has("packing_format") ? "packing_format" : "backend";
    const Json packing = settings.value({key}, "auto");
    if (packing == "auto_round:llm_compressor") return read_auto_round_floats(groups);

    struct Packing {
      const char* name;
      std::string_view scheme;
      const char* layout;
    };
    for (const auto& [name, scheme, layout] : {Packing{"auto", kGptq, "gptq"},
                                               {"auto_round:auto_gptq", kGptq, "gptq"},
                                               {"auto_round:gptq", kGptq, "gptq"},
                                               {"auto_round:gptq:exllamav2", kGptq, "gptq"},
                                               {"auto_round", kGptq, "gptq_v2"},
                                               {"auto_round:gptqmodel", kGptq, "gptq_v2"},
                                               {"auto_round:auto_awq", kAwq, "gemm"},
                                               {"auto_round:awq", kAwq, "gemm"}}) {
      if (packing != name) continue;
      return add_int4_groups(find_conventions(settings, scheme, key, layout).front(), groups);
    }
    settings.refuse(key,
                    "expected auto_round, alone or with :auto_gptq, :gptqmodel, :auto_awq or "
                    ":llm_compressor, got ",
                    describe(packing));
  }

  void read_auto_round_floats(std::span<const Settings> groups) {
    const Settings& model = groups.front();
    for (const Settings& group : groups) {
      if (&group != &model && is_left_plain(group)) continue;
      const Json type = group.value({"data_type"}, model["data_type"]);
      const Json bits = group.value({"bits"}, model["bits"]);
      const bool is_mx = type == "mx_fp" || type == "mx_fp_rceil";
      const bool is_known = bits == 4 ? is_mx || type == "nv_fp" : is_mx && bits == 8;
      if (!is_known) {
        group.refuse("data_type", "expected nv_fp of 4 bits or mx_fp of 4 or 8, got ",
                     describe(type), " of ", describe(bits));
      }
      const char* format = !is_mx      ? "nvfp4-pack-quantized"
                           : bits == 4 ? "mxfp4-pack-quantized"
                                       : "mxfp8-quantized";
      const Convention convention = find_conventions(group, kCompressedTensors, "", format).front();
      group.require_one_of("group_size", {scale_block(convention.format)}, name(convention.format));
      group.require_one_of("sym", {true}, name(convention.format));
      add(convention);
    }
  }

  Conventions conventions_;
};

}  // namespace

std::string method_of(const Settings& settings, std::string_view default_method) {
  const Json stated = settings.value({"quant_method", "method"}, default_method);
  std::string method = stated.is_string() ? stated.get<std::string>() : "";
  for (char& letter : method) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  if (method.starts_with(kModelOpt)) return std::string(kModelOpt);
  return method == "intel/auto-round" || method == "auto_round" ? std::string(kAutoRound) : method;
}

Conventions read_settings(const Settings& settings, std::string_view default_method) {
  return SchemeReader().read(settings, method_of(settings, default_method));
}

Json weight_settings(WeightFormat format) {
  Json settings = {
      {"num_bits", bit_width(code_dtype(format))}, {"type", "float"}, {"symmetric", true}};
  if (is_microscaled(format)) settings["group_size"] = scale_block(format);
  if (scaling(format) == Scaling::Block)
    settings["block_structure"] = block_shape(kFp8Block, kFp8Block);
  return settings;
}

}  // namespace sluice
