#include "formats/expert_stacks.hpp"

#include <optional>

#include "formats/banks.hpp"
#include "formats/host_matrix.hpp"
#include "formats/matrix_copy.hpp"
#include "formats/model_traits.hpp"

namespace sluice {
namespace {

constexpr std::string_view kStackBiasEnding = "_bias";

/// Stacks whose rows need no meaning: each slab becomes one layer, named as the stack is.
struct NamedStack {
  std::string_view ending;
  bool is_transposed = false;
};
constexpr auto kNamedStacks = std::to_array<NamedStack>({
    {".input_linear.weight"},  // Granite, JetMoE
    {".output_linear.weight"},
    {".experts.fc1.weight", true},  // Aria
    {".experts.fc2.weight", true},
    {".moe.gate_proj.weight"},  // Step
    {".moe.up_proj.weight"},
    {".moe.down_proj.weight"},
    {".experts.w13_weight"},  // Inkling
    {".experts.w2_weight"},
    {".feed_forward.up_proj", true},  // Ergo
    {".feed_forward.down_proj", true},
    {".experts.mlp.w1"},  // DBRX, whose first two axes are one
    {".experts.mlp.v1"},
    {".experts.mlp.w2", true},
});

std::optional<ExpertStack> make_stack(const std::string& tensor, const std::vector<int64_t>& shape,
                                      std::vector<std::string> banks, bool is_transposed,
                                      int64_t flat_experts = 0) {
  Dims axes;
  if (shape.size() == 3) {
    axes = Dims(shape);
  } else if (shape.size() == 2 && flat_experts > 0 && shape[0] % flat_experts == 0) {
    axes = {flat_experts, shape[0] / flat_experts, shape[1]};
  } else {
    return {};
  }
  if (is_transposed) std::swap(axes[1], axes[2]);
  const int64_t count = std::ssize(banks);
  if (std::ranges::min(axes) <= 0 || axes[1] % count != 0) return {};
  return ExpertStack{tensor,          shape,   std::move(banks), axes[0],
                     axes[1] / count, axes[2], is_transposed};
}

std::optional<ExpertStack> named_stack(const std::string& tensor, const std::vector<int64_t>& shape,
                                       const Json& config) {
  const auto* form = std::ranges::find_if(
      kNamedStacks, [&](const NamedStack& each) { return tensor.ends_with(each.ending); });
  if (form == kNamedStacks.end()) return {};
  const auto [parent, leaf] =
      split_name(tensor.ends_with(".weight") ? split_name(tensor).first : tensor);
  const bool is_flat = parent.ends_with("experts.mlp");
  const std::string bank = is_flat || parent.ends_with("experts")
                               ? join_name(parent, leaf)
                               : concat(parent, ".experts.", leaf);
  const Json& count = member(member(config, "ffn_config"), "moe_num_experts");
  return make_stack(tensor, shape, {bank}, form->is_transposed,
                    is_flat && count.is_number_integer() ? count.get<int64_t>() : 0);
}

/// experts.gate_up_proj and experts.down_proj, or with no gate experts.up_proj.
std::optional<ExpertStack> projection_stack(const std::string& tensor, const TensorShapes& tensors,
                                            const ModelTraits& traits) {
  const auto [parent, leaf] = split_name(tensor);
  if (split_name(parent).second != "experts") return {};
  const ExpertLeaves& leaves = traits.expert_leaves;
  std::vector<std::string> banks;
  if (leaf == "gate_up_proj") banks.push_back(join_name(parent, leaves.gate));
  if (leaf == "gate_up_proj" || leaf == "up_proj") banks.push_back(join_name(parent, leaves.up));
  if (leaf == "down_proj") banks.push_back(join_name(parent, leaves.down));

  const auto gate_up = tensors.find(join_name(parent, "gate_up_proj"));
  const auto down = tensors.find(join_name(parent, "down_proj"));
  std::optional<bool> is_transposed;
  if (gate_up != tensors.end() && down != tensors.end()) {
    is_transposed = is_transposed_pair(gate_up->second, down->second);
  } else if (traits.expert_loading == ExpertLoading::Merged) {
    is_transposed = false;
  }
  if (banks.empty() || !is_transposed) return {};
  auto stack = make_stack(tensor, tensors.at(tensor), std::move(banks), *is_transposed);
  if (stack) stack->is_interleaved = traits.expert_loading == ExpertLoading::Blocks;
  return stack;
}

ExpertStack bias_of(ExpertStack stack) {
  stack.tensor += kStackBiasEnding;
  stack.shape = {stack.experts, stack.n * std::ssize(stack.banks)};
  stack.k = 1;
  stack.is_transposed = false;
  stack.is_bias = true;
  return stack;
}

}  // namespace

Dims ExpertStack::slab_shape() const {
  const int64_t rows = n * std::ssize(banks);
  return is_transposed ? Dims{k, rows} : Dims{rows, k};
}

TensorView ExpertStack::matrix_in(const TensorView& slab, size_t bank) const {
  const int64_t first = static_cast<int64_t>(bank) * (is_interleaved ? 1 : n);
  TensorView matrix = (is_transposed ? swap_axes(slab) : slab).slice(0, first, first + n);
  if (is_interleaved) matrix.strides[0] *= std::ssize(banks);
  return matrix;
}

TensorView ExpertStack::read(const Checkpoint& source, int64_t expert, size_t bank) const {
  const Dims slab = slab_shape();
  const TensorView all = source.tensor(tensor).reshape({experts * slab[0], slab[1]});
  return contiguous_copy(matrix_in(all.slice(0, expert * slab[0], (expert + 1) * slab[0]), bank));
}

ExpertStack ExpertStack::undivided() const {
  ExpertStack whole = *this;
  whole.n *= std::ssize(banks);
  whole.banks = {tensor};
  return whole;
}

std::vector<ExpertStack> find_expert_stacks(const TensorShapes& tensors, const Json& config) {
  const ModelTraits traits = model_traits(config);
  std::vector<ExpertStack> stacks;
  for (const auto& [name, shape] : tensors) {
    std::optional<ExpertStack> stack = projection_stack(name, tensors, traits);
    if (!stack) stack = named_stack(name, shape, config);
    if (!stack) continue;
    stacks.push_back(*stack);
    ExpertStack bias = bias_of(*stack);
    const auto stored = tensors.find(bias.tensor);
    if (stored != tensors.end() && stored->second == bias.shape) stacks.push_back(std::move(bias));
  }
  return stacks;
}

TensorShapes plain_tensor_shapes(const Checkpoint& source) {
  TensorShapes shapes;
  for (const std::string& name : source.tensor_names()) {
    const TensorInfo& info = source.tensor_info(name);
    if (is_plain_dtype(dtype_of(info).value_or(DType::U8))) shapes[name] = info.shape;
  }
  return shapes;
}

std::vector<ExpertStack> stacks_in_transformers(const Checkpoint& source, const Json& config) {
  const ModelTraits traits = model_traits(config);
  if (traits.expert_loading == ExpertLoading::AsStored) return {};
  const std::vector<std::string> banks = source.bank_names();
  const auto is_separate = [&](const std::string& bank) {
    return std::ranges::binary_search(banks, bank) &&
           source.bank_info(bank).stacked_tensors.empty();
  };
  TensorShapes shapes;
  for (const std::string& bank : banks) {
    const auto [parent, leaf] = split_name(bank);
    const bool is_up = leaf == traits.expert_leaves.up;
    if (!is_separate(bank) || (!is_up && leaf != traits.expert_leaves.down)) continue;
    const bool has_gate = is_up && is_separate(join_name(parent, traits.expert_leaves.gate));
    const std::string name =
        join_name(parent, has_gate ? "gate_up_proj" : (is_up ? "up_proj" : "down_proj"));
    const BankInfo& info = source.bank_info(bank);
    const int64_t rows = has_gate ? 2 * info.n : info.n;
    shapes[name] = {info.experts, rows, info.k};
    if (traits.expert_loading != ExpertLoading::Merged) std::swap(shapes[name][1], shapes[name][2]);
    if (source.has_tensor(join_name(expert_layer(bank, 0), "bias"))) {
      shapes[concat(name, kStackBiasEnding)] = {info.experts, rows};
    }
  }
  return find_expert_stacks(shapes, config);
}

}  // namespace sluice
