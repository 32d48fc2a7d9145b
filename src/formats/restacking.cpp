#include "formats/restacking.hpp"

#include <functional>

#include "formats/banks.hpp"
#include "formats/host_matrix.hpp"
#include "formats/layers.hpp"
#include "formats/matrix_copy.hpp"
#include "formats/model_traits.hpp"
#include "sluice/formats/quantize.hpp"

namespace sluice {
namespace {

constexpr std::string_view kRestackingKey = "sluice_expert_stacks";

std::string unstacked_name(const ExpertStack& stack, int64_t expert, size_t bank) {
  return join_name(expert_layer(stack.banks[bank], expert), stack.is_bias ? "bias" : "weight");
}

/// A bias comes as a column.
MatrixView unstacked_matrix(const Checkpoint& source, const ExpertStack& stack, int64_t expert,
                            size_t bank) {
  if (!stack.is_bias) return source.matrix(expert_layer(stack.banks[bank], expert));
  const TensorView bias = source.tensor(unstacked_name(stack, expert, bank));
  return plain_matrix(bias.reshape({bias.size(), 1}));
}

std::vector<ExpertStack> recorded_stacks(const Checkpoint& source, const Json& config,
                                         const Json& record) {
  const auto refuse = [&] {
    fail_file(source.folder() / kConfigFile, kRestackingKey,
              ": expected the shapes of stacked experts by name, got ", describe(record));
  };
  if (!record.is_object()) refuse();
  TensorShapes shapes;
  for (const auto& [name, shape] : record.items()) {
    if (!shape.is_array() || !std::ranges::all_of(shape, &Json::is_number_integer)) refuse();
    shapes[name] = shape.get<std::vector<int64_t>>();
  }
  std::vector<ExpertStack> stacks = find_expert_stacks(shapes, config);
  if (stacks.size() != shapes.size()) refuse();
  return stacks;
}

}  // namespace

void plan_split(Conversion& conversion, const ExpertStack& stack) {
  const Checkpoint& source = conversion.source();
  const TensorView stored = source.tensor(stack.tensor);
  if (stored.shape != Dims(stack.shape) || !is_plain_dtype(stored.dtype)) {
    fail_file(conversion.file_of(stack.tensor), "tensor '", excerpt(stack.tensor),
              "': expected plain experts ", Dims(stack.shape), ", got ", stored);
  }
  const TensorInfo info =
      make_tensor_info(stored.dtype, stack.is_bias ? Dims{stack.n} : Dims{stack.n, stack.k});
  for (int64_t expert = 0; expert < stack.experts; ++expert) {
    for (size_t bank = 0; bank < stack.banks.size(); ++bank) {
      const std::string name = unstacked_name(stack, expert, bank);
      conversion.replace({stack.tensor}, {{name, info}},
                         [&source, stack, name, expert, bank](CheckpointWriter& writer) {
                           writer.append(name, stack.read(source, expert, bank));
                         });
    }
  }
}

std::vector<std::string> plan_join(Conversion& conversion, const ExpertStack& stack, DType dtype) {
  const Checkpoint& source = conversion.source();
  std::vector<std::string> layers;
  std::vector<std::string> old_names;
  bool is_all_plain = true;
  for (int64_t expert = 0; expert < stack.experts; ++expert) {
    for (size_t bank = 0; bank < stack.banks.size(); ++bank) {
      const std::string layer = expert_layer(stack.banks[bank], expert);
      const MatrixView matrix = unstacked_matrix(source, stack, expert, bank);
      const std::vector<std::string> names =
          stack.is_bias ? std::vector{join_name(layer, "bias")} : source.matrix_tensor_names(layer);
      if (matrix.n() != stack.n || matrix.k() != stack.k) {
        fail_file(conversion.file_of(names[0]), "tensor '", excerpt(names[0]), "': expected ",
                  Dims{stack.n, stack.k}, " to fit '", excerpt(stack.tensor), "', got ",
                  Dims{matrix.n(), matrix.k()});
      }
      is_all_plain &= is_plain(matrix.format);
      old_names.insert(old_names.end(), names.begin(), names.end());
      if (!stack.is_bias) layers.push_back(layer);
    }
  }
  if (is_all_plain) dtype = source.tensor(old_names[0]).dtype;
  conversion.replace(old_names, {{stack.tensor, make_tensor_info(dtype, Dims(stack.shape))}},
                     [&source, stack, dtype](CheckpointWriter& writer) {
                       const TensorView slab = allocate_host_tensor(dtype, stack.slab_shape());
                       for (int64_t expert = 0; expert < stack.experts; ++expert) {
                         for (size_t bank = 0; bank < stack.banks.size(); ++bank) {
                           const MatrixView matrix = unstacked_matrix(source, stack, expert, bank);
                           copy_matrix(stack.matrix_in(slab, bank), dequantize(matrix, dtype));
                         }
                         writer.append(stack.tensor, slab);
                       }
                     });
  return layers;
}

void record_restacking(Json& config, const Restacking& restacking) {
  config.erase(kRestackingKey);
  if (restacking.split.empty() && restacking.joined.empty()) return;
  Json& record = config[kRestackingKey] = {{"split", Json::object()}, {"joined", Json::object()}};
  for (const ExpertStack& stack : restacking.split) record["split"][stack.tensor] = stack.shape;
  for (const ExpertStack& stack : restacking.joined) record["joined"][stack.tensor] = stack.shape;
}

Restacking take_restacking(const Checkpoint& source, Json& config) {
  const Json record = member(config, kRestackingKey);
  if (!record.is_null()) config.erase(kRestackingKey);
  // transformers keeps the note when it saves a model that it has dequantised.
  if (!record.is_null() && source.scheme() != "none") {
    return {recorded_stacks(source, config, member(record, "split")),
            recorded_stacks(source, config, member(record, "joined"))};
  }
  if (model_traits(config).expert_loading == ExpertLoading::Merged) return {};
  return {stacks_in_transformers(source, config), {}};
}

std::vector<std::string> conv1d_layers(const Checkpoint& source) {
  if (source.config_text().empty() ||
      !model_traits(parse_config(source.folder(), source.config_text())).has_conv1d) {
    return {};
  }
  std::vector<std::string> layers = source.matrix_names();
  std::erase_if(layers, std::not_fn(has_conv1d_name));
  return layers;
}

std::vector<SplitExperts> split_experts(const Checkpoint& source) {
  if (source.config_text().empty()) return {};
  Json config = parse_config(source.folder(), source.config_text());
  std::vector<SplitExperts> all;
  for (const ExpertStack& stack : take_restacking(source, config).split) {
    SplitExperts& split = all.emplace_back(SplitExperts{
        stack.tensor, stack.shape, {}, stack.is_transposed, stack.is_interleaved, stack.is_bias});
    for (int64_t expert = 0; expert < stack.experts; ++expert) {
      std::vector<std::string>& layers = split.layers.emplace_back();
      for (const std::string& bank : stack.banks) {
        layers.push_back(expert_layer(bank, expert));
        // Refuses one that is missing.
        (void)unstacked_matrix(source, stack, expert, layers.size() - 1);
      }
    }
  }
  return all;
}

}  // namespace sluice
