// Reads a layer's second half: an MLP, experts, or both.

#include <cmath>
#include <numeric>

#include "reader.hpp"
#include "shares.hpp"

namespace decoder {
namespace {

using sluice::DType;
using sluice::Gating;
using sluice::MatrixView;
using sluice::TensorView;

bool is_gated(const Config& config) { return config.gate.function != sluice::GateFunction::ReLU2; }

Mlp read_mlp(Reader& reader, const std::string& mlp) {
  const Config& config = reader.config();
  const Names projections =
      is_gated(config) ? Names{mlp + "gate_proj", mlp + "up_proj"} : Names{mlp + "up_proj"};
  const sluice::MatrixView first = reader.matrix(projections[0]);
  const sluice::MatrixView down = reader.matrix(mlp + "down_proj");
  for (const std::string& projection : projections) reader.require_rows(projection, down.k());
  const sluice::Range own = inner_channels(first, down, reader.shard());
  Linear gate_up = reader.linear(projections, config.mlp_bias,
                                 is_gated(config) ? Gating::Halves : Gating::None, {own, own});
  gate_up.gate = config.gate;
  return {gate_up, reader.partial_linear(mlp + "down_proj", config.mlp_bias, own)};
}

/// Appends a shared expert to the banks, cut into experts of the others' width, and returns how
/// many. Where the two are not alike, it changes nothing and returns 0.
int64_t join_shared_expert(Reader& reader, const std::string& mlp, Gating gating,
                           std::vector<Matrices>& gate_up, Matrices& down) {
  constexpr int64_t kMostSlots = 16;
  const Config& config = reader.config();
  if (reader.shard().ranks > 1 || config.latent_experts || config.mlp_bias || config.expert_bias ||
      gating != Gating::Halves)
    return 0;
  const Matrices shared{reader.matrix(mlp + "gate_proj"), reader.matrix(mlp + "up_proj"),
                        reader.matrix(mlp + "down_proj")};
  const int64_t inner = down[0].k();
  const int64_t count = shared[2].k() / inner;
  for (const char* name : {"gate_proj", "up_proj"}) reader.require_rows(mlp + name, shared[2].k());
  const auto can_be_cut = [&](const MatrixView& matrix) {
    return has_format_of(matrix, down[0]) && has_format_of(matrix, gate_up[0][0]) &&
           (is_plain(matrix.format) ||
            (inner % std::max<int64_t>(128, matrix.group_size) == 0 &&
             !matrix.group_index.is_set() && matrix.scale_layout == sluice::ScaleLayout::RowMajor));
  };
  if (count * inner != shared[2].k() || config.routing.top_k + count > kMostSlots ||
      !std::ranges::all_of(shared, can_be_cut) || !can_be_cut(gate_up[0][0]))
    return 0;

  if (gate_up.size() == 1) {
    Matrices& ups = gate_up.emplace_back();
    for (MatrixView& both : gate_up[0]) {
      ups.push_back(slice_rows(both, inner, 2 * inner));
      both = slice_rows(both, 0, inner);
    }
  }
  for (int64_t begin = 0; begin < count * inner; begin += inner) {
    for (const int part : {0, 1})
      gate_up[part].push_back(slice_rows(shared[part], begin, begin + inner));
    down.push_back(slice_columns(shared[2], begin, begin + inner));
  }
  return count;
}

/// The router, and the experts that it chooses among. `mlp` is the prefix of any shared expert.
Experts read_routed_experts(Reader& reader, const std::string& router, const std::string& experts,
                            int64_t count, const std::string& mlp = "") {
  const Config& config = reader.config();
  const Names banks = reader.checkpoint().bank_names();
  const auto has_bank = [&](const char* name) {
    return std::ranges::binary_search(banks, experts + name);
  };
  Names gate_up = has_bank("w1") ? Names{"w1", "w3"} : Names{"gate_proj", "up_proj"};
  const Names down{has_bank("w2") ? "w2" : "down_proj"};
  Gating gating = Gating::Halves;
  if (!is_gated(config)) {
    gate_up = {"up_proj"};
    gating = Gating::None;
  } else if (has_bank("gate_up_proj")) {
    gate_up = {"gate_up_proj"};
    gating = config.stacked_gating;
  }

  reader.require_rows(router, count);
  std::vector<Matrices> first = reader.bank(experts, gate_up, count);
  std::vector<Matrices> second = reader.bank(experts, down, count);
  const int64_t shared = mlp.empty() || config.names.shared_expert.empty()
                             ? 0
                             : join_shared_expert(reader, mlp + config.names.shared_expert + ".",
                                                  gating, first, second[0]);
  Names logits{router};
  if (shared > 0 && config.gates_shared_expert) logits.push_back(mlp + "shared_expert_gate");
  Experts weights{.router = reader.linear(logits, config.expert_bias),
                  .gate_up = reader.pack(first, gating),
                  .down = reader.pack(second, Gating::None),
                  .shared_in_banks = shared};
  if (config.expert_bias) {
    // This bias alone has no default in transformers.
    (void)reader.checkpoint().tensor_info(router + ".bias");
    weights.gate_up_bias = reader.bank_bias(experts, gate_up, count);
    weights.down_bias = reader.bank_bias(experts, down, count);
  }
  if (config.selection_bias)
    weights.selection_bias = reader.floats({router + ".e_score_correction_bias"}, {count});
  if (reader.shard().ranks > 1) {
    const auto [begin, end] = shard_range(count, reader.shard());
    std::vector<int> ids(count, -1);
    std::iota(ids.begin() + begin, ids.begin() + end, 0);
    weights.own_ids = reader.stream().allocate<int>(count);
    reader.stream().copy_blocking(weights.own_ids, sluice::host_view(ids));
  }
  return weights;
}

Experts read_experts(Reader& reader, const std::string& mlp, int64_t count) {
  const Config& config = reader.config();
  if (config.gates_shared_expert) reader.require_rows(mlp + "shared_expert_gate", 1);
  Experts weights =
      read_routed_experts(reader, mlp + config.names.router, mlp + "experts.", count, mlp);
  if (weights.shared_in_banks > 0) return weights;
  if (!config.names.shared_expert.empty())
    weights.shared = read_mlp(reader, mlp + config.names.shared_expert + ".");
  if (config.gates_shared_expert) {
    std::vector<double> gate(config.hidden);
    sluice::decode_row(reader.matrix(mlp + "shared_expert_gate"), 0, gate);
    weights.shared_gate = to_device(reader.stream(), gate, reader.dtype(), {config.hidden});
  }
  if (config.latent_experts) {
    weights.to_latent = reader.linear({mlp + "fc1_latent_proj"}, config.mlp_bias);
    weights.from_latent = reader.linear({mlp + "fc2_latent_proj"}, config.mlp_bias);
  }
  return weights;
}

ExpertsBesideMlp read_experts_beside_mlp(Reader& reader, const std::string& layer, int64_t count) {
  Experts experts = read_routed_experts(reader, layer + "router.proj", layer + "experts.", count);
  experts.router.alpha = static_cast<float>(1 / std::sqrt(reader.config().hidden));
  const auto [begin, end] = shard_range(count, reader.shard());
  experts.scales = reader.floats({layer + "router.per_expert_scale"}, {count}).slice(0, begin, end);
  return {read_mlp(reader, layer + "mlp."),
          experts,
          reader.tensor(layer + "router.scale"),
          reader.tensor(layer + "pre_feedforward_layernorm_2.weight"),
          reader.tensor(layer + "post_feedforward_layernorm_1.weight"),
          reader.tensor(layer + "post_feedforward_layernorm_2.weight")};
}

}  // namespace

FeedForward read_feed_forward(Reader& reader, const std::string& layer, const LayerConfig& own) {
  const Config& config = reader.config();
  const std::string mlp =
      reader.first_stored({layer + config.names.mlp + ".", layer + "block_sparse_moe."});
  const auto core = [&]() -> decltype(FeedForward::core) {
    if (own.experts == 0) return read_mlp(reader, mlp);
    if (config.experts_beside_mlp) return read_experts_beside_mlp(reader, layer, own.experts);
    return read_experts(reader, mlp, own.experts);
  };
  return {reader.tensor(layer + config.names.feed_forward_norm + ".weight"), core(),
          config.sandwich_norms ? reader.tensor(layer + "post_feedforward_layernorm.weight")
                                : TensorView{}};
}

}  // namespace decoder
