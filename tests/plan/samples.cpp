#include "plan/samples.hpp"

#include "formats/matrix_parts.hpp"

namespace sluice::test {
namespace {

using enum DType;

class SampleMaker {
 public:
  SampleMaker(const Stream& stream, Target target) : stream_(stream), target_(target) {
    add_rows();
    add_sampling();
    add_attention();
    add_latent();
    add_sparse();
    add_recurrent();
    add_gemms();
    add_experts();
    add_lora();
  }

  std::vector<Sample> samples;

 private:
  template <class Plan>
  void add(const char* name, const typename Plan::Spec& spec,
           const typename Plan::Operands& operands) {
    using Operands = typename Plan::Operands;
    const Plan plan(stream_, spec);
    const auto copy = [](const void* from) {
      return std::make_shared<Operands>(*static_cast<const Operands*>(from));
    };
    samples.push_back({name, &Plan::operands(), copy(&operands), copy,
                       [plan](const Stream& stream, const Sample::Operands& given) {
                         plan.execute(stream, *static_cast<const Operands*>(given.get()));
                       },
                       plan.describe()});
  }

  [[nodiscard]] int64_t sized(int64_t small, int64_t on_gpu) const {
    return target_ == Target::kGpu ? on_gpu : small;
  }
  TensorView values(const Dims& shape, DType dtype = BF16) {
    return to_device(stream_, random_.normal(dtype, shape));
  }
  TensorView ones(const Dims& shape) { return to_device(stream_, filled(F32, shape, 1)); }
  TensorView ints(const Dims& shape, const std::function<int64_t(int64_t)>& value) {
    TensorView tensor = host_tensor(I32, shape);
    for (int64_t i = 0; i < tensor.size(); ++i)
      static_cast<int*>(tensor.data)[i] = static_cast<int>(value(i));
    return to_device(stream_, tensor);
  }
  TensorView steps(const Dims& shape, int64_t step = 1, int64_t first = 0) {
    return ints(shape, [=](int64_t i) { return first + i * step; });
  }
  MatrixView matrix(WeightFormat format, int64_t n, int64_t k) {
    MatrixView result = quantize({.codes = random_.normal(BF16, {n, k})}, {format});
    for_each_part(result, [&](const char*, TensorView& part) { part = to_device(stream_, part); });
    return result;
  }
  PackedBank bank(int64_t n, int64_t k, const PackOptions& options = {}) {
    const auto one = [&] { return matrix(WeightFormat::NVFP4, n, k); };
    return pack_bank(stream_, std::vector{one(), one(), one(), one()}, options);
  }

  void add_rows() {
    using enum WeightFormat;
    const int64_t rows = sized(4, 512);
    add<SelectRowsPlan>("SelectRows", {}, {values({8, 32}), steps({4}), values({4, 32})});
    add<DequantizePlan>("Dequantize", {NVFP4}, {matrix(NVFP4, 4, 32), values({4, 32})});
    add<EmbeddingPlan>("Embedding", {NVFP4}, {matrix(NVFP4, 8, 32), steps({4}), values({4, 32})});
    add<QuantizePlan>("Quantize", {NVFP4, 512, rows},
                      {values({rows, 512}), matrix(NVFP4, rows, 512)});
    add<RmsNormPlan>("RmsNorm", {.k = 32, .max_rows = 4, .format = MXFP8},
                     {values({4, 32}), values({4, 32}), values({32}), values({4, 32}),
                      values({4, 32}), matrix(MXFP8, 4, 32)});
    add<RmsNormPlan>("RmsNorm", {.k = 32, .max_rows = 4, .sandwich = true},
                     {.input = values({4, 32}),
                      .residual = values({4, 32}),
                      .output = values({4, 32}),
                      .input_weight = values({32})});
    add<RoutingPlan>("Routing", {8, 2}, {values({4, 8}), values({8}), steps({4, 2}), ones({4, 2})});
    add<SamplePlan>("Sample", {64},
                    {values({4, 64}), steps({8}).reinterpret(U64, {4}), ones({4}), steps({4}, 3),
                     ones({4}), steps({4})});
    add<AdvancePlan>("Advance", {1024},
                     {steps({3}, 2), steps({2, 2}), steps({2}), steps({4}), steps({4}), steps({2}),
                      steps({2, 2}, 0, -1)});
    const auto path = [&] { return ints({2, 2}, [](int64_t i) { return i % 2 == 0 ? 1 : -1; }); };
    add<CacheMovePlan>("CacheMove", {2, 64},
                       {values({2, 16, 2, 64}), values({2, 16, 2, 64}), {}, steps({6}, 5), path()});
    add<CacheMovePlan>(
        "CacheMove", {0, 64},
        {values({2, 16, 64}), {}, ones({2, 16}), steps({6}, 5), path(), steps({3}, 3)});
  }

  void add_sampling() {
    const int64_t vocabulary = sized(64, 32768);
    const auto mask = [&](const Dims& shape) { return ints(shape, [](int64_t) { return -2; }); };
    SampleOperands o{.logits = values({2, vocabulary}),
                     .seeds = steps({4}).reinterpret(U64, {2}),
                     .temperature = ones({2}),
                     .top_k = steps({2}, 5),
                     .top_p = ones({2}),
                     .tokens = steps({2}),
                     .min_p = to_device(stream_, filled(F32, {2}, 0.01)),
                     .repetition_penalty = ones({2}),
                     .frequency_penalty = ones({2}),
                     .presence_penalty = ones({2}),
                     .token_counts = ints({3, vocabulary}, [](int64_t i) { return i % 3 - 1; }),
                     .count_slots = steps({2}, -2, 2),
                     .bias_tokens = steps({2, 3}),
                     .bias_values = ones({2, 3}),
                     .token_mask = mask({2, vocabulary / 32}),
                     .logprobs = ones({2}),
                     .top_tokens = steps({2, 4}),
                     .top_logprobs = ones({2, 4}),
                     .probabilities = ones({2, vocabulary})};
    add<SamplePlan>("Sample", {.vocabulary = vocabulary, .max_rows = 2}, o);
    add<LogprobsPlan>("Logprobs", {vocabulary},
                      {o.logits, steps({2}), ones({2}), steps({2, 4}), ones({2, 4})});
    add<RejectionSamplePlan>(
        "RejectionSample", {vocabulary, 2},
        {.logits = values({2, 3, vocabulary}),
         .draft_tokens = steps({2, 2}),
         .draft_parents = steps({2, 2}, 0, -1),
         .draft_probabilities = to_device(
             stream_, filled(F32, {2, 2, vocabulary}, 1.0 / static_cast<double>(vocabulary))),
         .seeds = steps({4}).reinterpret(U64, {2}),
         .temperature = o.temperature,
         .top_k = o.top_k,
         .top_p = o.top_p,
         .tokens = steps({2, 3}),
         .min_p = o.min_p,
         .repetition_penalty = o.repetition_penalty,
         .frequency_penalty = o.frequency_penalty,
         .presence_penalty = o.presence_penalty,
         .token_counts = to_device(stream_, o.token_counts),
         .count_slots = o.count_slots,
         .bias_tokens = o.bias_tokens,
         .bias_values = o.bias_values,
         .token_mask = mask({2, 3, vocabulary / 32}),
         .logprobs = ones({2, 3}),
         .top_tokens = steps({2, 3, 4}),
         .top_logprobs = ones({2, 3, 4}),
         .rejected = steps({2}),
         .path = steps({2, 2}),
         .last_tokens = steps({2})});
  }

  void add_attention() {
    const int64_t pages = sized(2, 256);
    const int64_t tokens = sized(4, 200);
    const auto pool = [&] { return values({2 * pages, 16, 2, 64}); };
    const auto queries = [&] { return values({tokens, 4, 64}); };
    AttentionSpec spec{4, 2, 64, tokens, 2, 16 * pages, 16};
    AttentionOperands operands{
        .query = queries(),
        .key = pool(),
        .value = pool(),
        .output = queries(),
        .lse = ones({tokens, 4}),
        .query_starts = ints({3}, [&](int64_t i) { return i < 2 ? i : tokens; }),
        .page_table = steps({2, pages}),
        .key_lengths = steps({2}, -1, 16 * pages),
        .sinks = ones({4})};
    add<AttentionPlan>("Attention", spec, operands);
    add_appending(spec, operands);
    spec.page_size = 0;
    operands.key = operands.key.reshape({32 * pages, 2, 64});
    operands.value = operands.value.reshape(operands.key.shape);
    operands.page_table = operands.key_lengths = {};
    operands.key_starts = steps({3}, 16 * pages);
    spec.gate = OutputGate::Sigmoid;
    operands.gate = queries();
    spec.tree = true;
    operands.draft_parents = ints({2, 3}, [](int64_t) { return -1; });
    add<AttentionPlan>("Attention", spec, operands);

    add<MergeAttentionPlan>("MergeAttention", {4, 64},
                            {queries(), ones({tokens, 4}), values({2, tokens, 4, 64}),
                             ones({2, tokens, 4}), queries(), ones({tokens, 4})});

    const auto small_pool = [&] { return values({4, 16, 2, 64}); };
    add<CacheWritePlan>("CacheWrite", {4, 2, 64},
                        {values({3, 4, 64}), values({3, 2, 64}), values({3, 2, 64}),
                         values({3, 4, 64}), small_pool(), small_pool(), steps({3}, 5), steps({3}),
                         values({8, 64}), values({64}), values({64})});
    add<PageCopyPlan>("PageCopy", {16, 2, 64},
                      {small_pool(), small_pool(), steps({2}), steps({2}, 1, 2)});
  }

  void add_appending(AttentionSpec spec, AttentionOperands operands) {
    const int64_t tokens = operands.query.shape[0];
    spec.append = Append{};
    operands.key = values(operands.key.shape);
    operands.value = values(operands.key.shape);
    operands.new_key = values({tokens, 2, 64});
    operands.new_value = values({tokens, 2, 64});
    operands.slots = steps({tokens});
    operands.cos_sin = values({tokens, 64});
    operands.positions = steps({tokens});
    operands.query_norm = values({64});
    operands.key_norm = values({64});
    add<AttentionPlan>("Attention", spec, operands);
  }

  void add_latent() {
    const int64_t pages = sized(2, 64);
    const auto pool = [&] { return values({2 * pages, 16, 128}); };
    LatentAttentionSpec spec{4, 64, 64, 3, 2, 16 * pages, 16};
    spec.tree = true;
    LatentAttentionOperands operands{
        .query = values({3, 4, 128}),
        .cache = pool(),
        .output = values({3, 4, 64}),
        .lse = ones({3, 4}),
        .query_starts = ints({3}, [](int64_t i) { return i < 2 ? i : 3; }),
        .page_table = steps({2, pages}),
        .key_lengths = steps({2}, -1, 16 * pages),
        .sinks = ones({4}),
        .scale = 0.1F,
        .draft_parents = ints({2, 3}, [](int64_t) { return -1; })};
    add<LatentAttentionPlan>("LatentAttention", spec, operands);
    spec.sparse = true;
    spec.tree = false;
    operands.draft_parents = operands.query_starts = operands.page_table =
        operands.key_lengths = {};
    operands.slots = steps({3, 8 * pages});
    operands.list_lengths = steps({3}, -1, 8 * pages);
    add<LatentAttentionPlan>("LatentAttention", spec, operands);

    add<LatentWritePlan>("LatentWrite", {4, 64, 64},
                         {values({3, 128}), values({3, 4, 64}), values({3, 4, 64}), pool(),
                          steps({3}, 5), steps({3}), values({8, 64}), values({64})});
    add<LatentWritePlan>("LatentWrite",
                         {.heads = 4,
                          .latent_dim = 64,
                          .rotates = false,
                          .plain_dim = 16,
                          .format = WeightFormat::NVFP4},
                         {.latent = values({3, 128}),
                          .query = values({3, 4, 80}),
                          .query_output = values({3, 4, 128}),
                          .cache = pool(),
                          .slots = steps({3}, 5),
                          .weight = matrix(WeightFormat::NVFP4, 64, 64)});
    add<LatentGatherPlan>(
        "LatentGather", {64, 64, 16},
        {pool(), steps({2, 2}), steps({3}, 3), steps({2}), values({6, 64}), values({6, 2, 64})});
    add<HeadLinearPlan>(
        "HeadLinear", {WeightFormat::NVFP4, 2, 32, 16},
        {values({3, 2, 32}), matrix(WeightFormat::NVFP4, 32, 32), values({3, 2, 16})});
  }

  void add_lora() {
    const int64_t k = sized(32, 1024);
    add<LoraShrinkPlan>("LoraShrink", {k, 16, 2},
                        {values({3, k}), values({2, 2, 16, k}), ones({2}), steps({3}, 1, -1),
                         steps({2}, 8, 8), values({3, 2, 16})});
    add<LoraExpandPlan>("LoraExpand", {{24, 8}, 16},
                        {values({3, 2, 16}), values({2, 32, 16}), steps({3}, 1, -1),
                         steps({2}, 8, 8), values({3, 32}), values({3, 32})});
    add<GatePlan>("Gate", {32, {GateFunction::ReLU2}}, {values({3, 32}), values({3, 32})});
  }

  void add_sparse() {
    const int64_t listed = sized(4, 1024);
    const auto pool = [&] { return values({3 * listed, 2, 64}); };
    add<SparseAttentionPlan>("SparseAttention", {4, 2, 64, 3, listed},
                             {values({3, 4, 64}), pool(), pool(), values({3, 4, 64}), ones({3, 4}),
                              steps({3, listed}), steps({3}, -1, listed), ones({4})});
    add<IndexerWritePlan>(
        "IndexerWrite", {2, 16, 8},
        {values({3, 16}), values({3, 2, 16}), values({3, 2}), values({2, 4, 16}, E4M3),
         ones({2, 4}), values({3, 2, 16}, E4M3), ones({3, 2}), steps({3}, 2), steps({3}),
         values({4, 8}), values({16}), values({16})});
    add<IndexerScoresPlan>(
        "IndexerScores", {2, 16, 4},
        {values({4, 2, 16}, E4M3), ones({4, 2}), values({4, 4, 16}, E4M3), ones({4, 4}),
         steps({2, 2}), steps({2}, 3, 5), steps({3}, 2), ones({4, 8}), steps({4}), steps({4})});
    const int64_t width = sized(8, 1 << 16);
    add<TopKPlan>(
        "TopK", {4, 2, width, width / 2},
        {values({2, width}, F32), steps({2}, -1, width), steps({2, 2}), steps({2}), steps({2, 4})});
  }

  void add_recurrent() {
    // Two sequences, of which one is stepped through and one is chunked.
    const TensorView starts = ints({3}, [](int64_t i) { return i < 2 ? i : 12; });
    const TensorView snapshots = ints({12}, [](int64_t i) { return i == 5 ? 2 : -1; });
    const RecurrentSpec spec{Recurrence::Mamba2, 2, 1, 8, 8, 12, 2, 4, GatedNorm::AfterSilu};
    RecurrentOperands layer{.input = values({12, 32}),
                            .decay = values({12, 2}),
                            .a_log = ones({2}),
                            .dt_bias = values({2}),
                            .skip = values({2}),
                            .conv_weight = values({32, 4}),
                            .conv_bias = values({32}),
                            .gate = values({12, 16}),
                            .norm_weight = values({16}),
                            .state = values({3, 2, 8, 8}, F32),
                            .conv_state = values({3, 3, 32}),
                            .output = values({12, 16}),
                            .slots = steps({2}),
                            .initial_slots = steps({2}),
                            .snapshot_slots = snapshots,
                            .query_starts = starts};
    add<RecurrentPlan>("Recurrent", spec, layer);
    layer.beta = values({12, 2});
    layer.skip = {};
    RecurrentSpec delta = spec;
    delta.rule = Recurrence::GatedDelta;
    add<RecurrentPlan>("Recurrent", delta, layer);
    add<CausalConvPlan>(
        "CausalConv", {32, 4},
        {layer.input, values({12, 32}), values({12, 32}), layer.conv_weight, layer.conv_bias,
         layer.conv_state, values({12, 32}), layer.slots, layer.initial_slots, snapshots, starts});
  }

  void add_gemms() {
    const int64_t rows = sized(1, 200);
    const int64_t k = sized(64, 2048);
    const PackedWeight plain = pack(stream_, {.codes = values({64, k})});
    add<LinearPlan>("Linear", {.weight = plain.spec(), .max_rows = rows, .normalizes = true},
                    {.input = values({rows, k}),
                     .weight = plain,
                     .bias = values({64}),
                     .residual = values({rows, 64}),
                     .output = values({rows, 64}),
                     .norm_weight = values({k}),
                     .normalized = values({rows, k})});
    const PackedWeight staged = pack(stream_, matrix(WeightFormat::NVFP4, 64, k), {E2M1});
    add<LinearPlan>("Linear", {staged.spec(), 1},
                    {.quantized_input = matrix(WeightFormat::NVFP4, 1, k),
                     .weight = staged,
                     .output = values({1, 64})});
    if (target_ == Target::kFake) return;
    add<MatmulPlan>(
        "Matmul", {.max_batch = 2, .max_rows = 8, .n = 16, .k = k},
        {values({2, 8, k}), values({2, k, 16}), values({2, 8, 16}), values({2, 8, 16})});
  }

  void add_experts() {
    const int64_t n = sized(32, 32768);
    for (const DType activation : {BF16, E2M1}) {
      GroupedOperands gemm{.bank = bank(n, 64, {activation}),
                           .alphas = ones({4}),
                           .bias = values({4, n}),
                           .output = values({4, n})};
      RowGroups groups{steps({4}), steps({4}, 0, 1), steps({4})};
      if (activation == BF16) {
        gemm.input = values({4, 64});
      } else {
        gemm.quantized_input = matrix(WeightFormat::NVFP4, 4, 64);
        gemm.quantized_input.scales = to_device(stream_, filled(E4M3, {128, 4}, 1));
        gemm.quantized_input.scale_layout = ScaleLayout::Swizzled;
        groups.scale_offsets = steps({4});
      }
      add<IndexedPlan>("Indexed", {gemm.bank.spec(), 4}, {groups.indices, gemm});
      add<VariablePlan>("Variable", {gemm.bank.spec(), 4, 1, 4}, {groups, gemm});
    }
    const int64_t tokens = sized(1, 4);
    const int64_t hidden = sized(64, 8192);
    const PackedBank gate_up = bank(128, hidden, {E2M1, Gating::Halves});
    const PackedBank down = bank(hidden, 64, {E2M1});
    MoeOperands layer{values({tokens, hidden}),
                      ints({tokens, 2}, [](int64_t i) { return i % 4; }),
                      ones({tokens, 2}),
                      gate_up,
                      down,
                      ones({4}),
                      ones({4}),
                      values({4, 128}),
                      values({4, hidden}),
                      ones({1}),
                      ones({1}),
                      values({tokens, hidden}),
                      values({tokens, hidden}),
                      values({tokens, hidden}),
                      values({hidden})};
    add<MoePlan>("Moe",
                 {.gate_up = gate_up.spec(),
                  .down = down.spec(),
                  .top_k = 2,
                  .max_tokens = tokens,
                  .shared_expert = true},
                 layer);
    add<MoePlan>("Moe",
                 {.gate_up = gate_up.spec(),
                  .down = down.spec(),
                  .top_k = 2,
                  .max_tokens = tokens,
                  .routing = RoutingSpec{.experts = down.spec().matrices, .top_k = 2}},
                 {.input = layer.input,
                  .gate_up = gate_up,
                  .down = down,
                  .output = layer.output,
                  .router_logits = values({tokens, down.spec().matrices}),
                  .selection_bias = values({down.spec().matrices})});
    const MoeOperands quantized{.ids = layer.ids,
                                .weights = layer.weights,
                                .gate_up = bank(128, hidden, {E4M3, Gating::Halves}),
                                .down = bank(hidden, 64, {E4M3}),
                                .output = layer.output,
                                .quantized_input = matrix(WeightFormat::FP8, tokens, hidden),
                                .inner_scale = 1};
    add<MoePlan>("Moe",
                 {.gate_up = quantized.gate_up.spec(),
                  .down = quantized.down.spec(),
                  .top_k = 2,
                  .max_tokens = tokens,
                  .quantized_input = true,
                  .given_inner_scale = true},
                 quantized);
  }

  Stream stream_;
  Target target_;
  Random random_{1};
};

}  // namespace

void Sample::for_each_view(
    const Operands& given,
    const std::function<void(const OperandInfo&, TensorView&)>& visit) const {
  for (const OperandInfo& row : *table) {
    if (row.kind == OperandInfo::Kind::Matrix) {
      for_each_part(row.in<MatrixView>(given.get()),
                    [&](const char*, TensorView& part) { visit(row, part); });
    } else if (row.kind == OperandInfo::Kind::Tensor && row.in<TensorView>(given.get()).is_set()) {
      visit(row, row.in<TensorView>(given.get()));
    }
  }
}

Sample::Operands Sample::with_own_outputs(const Stream& stream) const {
  Operands own = copy();
  for_each_view(own, [&](const OperandInfo& row, TensorView& view) {
    if (row.is_written) view = to_device(stream, view);
  });
  return own;
}

std::vector<uint8_t> Sample::outputs(const Stream& stream, const Operands& given) const {
  std::vector<uint8_t> all;
  for_each_view(given, [&](const OperandInfo& row, const TensorView& view) {
    if (row.is_written) std::ranges::copy(bytes_of(to_host(stream, view)), std::back_inserter(all));
  });
  return all;
}

std::vector<Sample> all_samples(const Stream& stream, Target target) {
  return SampleMaker(stream, target).samples;
}

}  // namespace sluice::test
