#include "options.hpp"

#include <cmath>
#include <numeric>

#include "core/sizes.hpp"
#include "data.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

/// Random bf16 values that are dealt out as operands. Small cases need too many copies to allocate.
class Arena {
 public:
  explicit Arena(const Stream& stream)
      : values_(random_activations(stream, DType::BF16, 1, kValues).reshape({kValues})) {}

  TensorView take(const Dims& shape) {
    const int64_t count = element_count(shape);
    const int64_t first = taken_ + count <= kValues ? taken_ : 0;
    taken_ = round_up(first + count, 128);
    return values_.slice(0, first, first + count).reshape(shape);
  }

 private:
  static constexpr int64_t kValues = int64_t{1} << 29;

  TensorView values_;
  int64_t taken_ = 0;
};

class OptionsSuite {
 public:
  static constexpr int64_t kDecodeRows = 32, kPrefillRows = 8192;

  struct Timing {
    double us;
    int64_t bytes;
  };

  explicit OptionsSuite(const Stream& stream)
      : stream_(stream), inputs_(stream), outputs_(stream) {}

  Timing output_gate(int64_t rows, bool is_on) {
    return attend(rows, 1, {.gate = is_on ? OutputGate::Sigmoid : OutputGate::None});
  }

  /// Without the mask, each chunk that has queries is a sequence, so the work is the same.
  Timing chunked_mask(int64_t rows, bool is_on) {
    return is_on ? attend(rows, 2, {.chunk = keys_seen(rows)}) : attend(rows, 1, {});
  }

  Timing sandwich_norm(int64_t rows, bool is_on) {
    const Dims shape{rows, 5376};
    const auto make = [&](int /*copy*/) {
      return RmsNormOperands{.input = inputs_.take(shape),
                             .residual = inputs_.take(shape),
                             .weight = inputs_.take({shape[1]}),
                             .sum = blank(shape),
                             .output = blank(shape),
                             .input_weight = is_on ? inputs_.take({shape[1]}) : TensorView{}};
    };
    return time<RmsNormPlan>({.k = shape[1], .max_rows = rows, .sandwich = is_on},
                             8 * element_count(shape), make, [](RmsNormSpec&, auto& o) {
                               keep_first({&o.input, &o.residual, &o.sum, &o.output});
                             });
  }

  Timing norms_over_all_heads(int64_t rows, bool is_on) {
    return write_cache(rows, {.norms_span_heads = is_on});
  }
  Timing value_norm(int64_t rows, bool is_on) {
    return write_cache(rows, {.normalizes_values = is_on});
  }
  Timing shared_expert(int64_t rows, bool is_on) { return mix(rows, {.shared_expert = is_on}); }
  Timing relu2_experts(int64_t rows, bool is_on) {
    return mix(rows, {.gate = {is_on ? GateFunction::ReLU2 : GateFunction::SwiGLU}});
  }

  Timing logit_cap(int64_t rows, bool is_on) {
    constexpr int64_t kVocabulary = 131072, kHidden = 2048, kChecked = 128;
    const MatrixView matrix{.format = WeightFormat::BF16,
                            .codes = inputs_.take({kVocabulary, kHidden})};
    const PackedWeight weight = pack(stream_, matrix);  // One alone is ten times L2.
    const PackedWeight checked = pack(
        host_,
        {.format = matrix.format, .codes = to_host(stream_, matrix.codes.slice(0, 0, kChecked))});
    const auto make = [&](int /*copy*/) {
      return LinearOperands{.input = inputs_.take({rows, kHidden}),
                            .weight = weight,
                            .output = blank({rows, kVocabulary}),
                            .alpha = 0.5F};
    };
    return time<LinearPlan>(
        {.weight = weight.spec(), .max_rows = rows, .soft_cap = is_on ? 30.F : 0},
        2 * (kVocabulary * kHidden + rows * (kVocabulary + kHidden)), make,
        [&](LinearSpec& spec, auto& o) {
          keep_first({&o.input, &o.output});
          o.output = o.output.slice(1, 0, kChecked);
          o.weight = checked;
          spec.weight = checked.spec();
        });
  }

 private:
  static void keep_first(std::initializer_list<TensorView*> views) {
    for (TensorView* view : views)
      if (view->is_set()) *view = view->slice(0, 0, 1);
  }
  static int64_t keys_seen(int64_t rows) { return rows == kDecodeRows ? 1024 : rows / 2; }

  TensorView blank(const Dims& shape) {
    TensorView output = outputs_.take(shape);
    stream_.fill_bytes(output, 0xFF);
    return output;
  }
  [[nodiscard]] TensorView constant(DType dtype, int64_t count, double value) const {
    TensorView vector = stream_.allocate(dtype, {count});
    stream_.fill(vector, value);
    return vector;
  }
  [[nodiscard]] TensorView counting(const Dims& shape) const {
    std::vector<int> values(element_count(shape));
    std::iota(values.begin(), values.end(), 0);
    return to_device(stream_, host_view(values).reshape(shape));
  }

  /// `sample` cuts a call down to what the host then checks.
  template <class Plan>
  Timing time(typename Plan::Spec spec, int64_t bytes, const auto& make, const auto& sample) {
    const Plan plan(stream_, spec);
    std::vector<typename Plan::Operands> copies(rotation_count(bytes));
    for (int copy = 0; copy < std::ssize(copies); ++copy) copies[copy] = make(copy);
    const double us = time_us(stream_, static_cast<int>(copies.size()),
                              [&](int copy) { plan.execute(stream_, copies[copy]); });

    typename Plan::Operands& call = copies.back();
    sample(spec, call);
    std::vector<std::pair<TensorView, TensorView>> results;
    for (const OperandInfo& row : Plan::operands()) {
      if (row.kind != OperandInfo::Kind::Tensor) continue;
      TensorView& view = row.in<TensorView>(&call);
      if (!view.is_set() || view.device.is_host()) continue;
      view = to_host(stream_, view);
      if (row.is_written) results.emplace_back(to_host(host_, view), view);
    }
    Plan(host_, spec).execute(host_, call);
    for (const auto& [actual, expected] : results) require_close(actual, expected, plan.describe());
    return {us, bytes};
  }

  static void require_close(const TensorView& actual, const TensorView& expected,
                            const std::string& kernel) {
    std::vector<double> got(actual.size()), exact(actual.size());
    decode(actual.dtype, actual.data, got);
    decode(expected.dtype, expected.data, exact);
    std::ranges::transform(got, exact, got.begin(), std::minus());
    const auto squares = [](const std::vector<double>& values) {
      return std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    };
    if (const double error = std::sqrt(squares(got) / squares(exact)); !(error <= 0x1p-7))
      throw std::runtime_error(concat(kernel, " is off by ", error));
  }

  /// A sequence's keys are so many times those that its last query sees.
  Timing attend(int64_t rows, int64_t chunks, AttentionSpec spec) {
    constexpr int64_t kHeads = 32, kKvHeads = 8, kDim = 128, kPage = 16;
    const int64_t keys = chunks * keys_seen(rows), pages = keys / kPage;
    const int64_t batch = rows == kDecodeRows ? rows : rows / keys;
    spec = {.query_heads = kHeads,
            .kv_heads = kKvHeads,
            .head_dim = kDim,
            .max_tokens = rows,
            .max_batch = batch,
            .max_context = keys,
            .page_size = kPage,
            .chunk = spec.chunk,
            .gate = spec.gate};
    const bool has_gate = spec.gate != OutputGate::None;
    const TensorView table = counting({batch, pages});
    const TensorView lengths = constant(DType::I32, batch, static_cast<double>(keys));
    const Dims heads{rows, kHeads, kDim}, pool{batch * pages, kPage, kKvHeads, kDim};
    const auto make = [&](int /*copy*/) {
      return AttentionOperands{.query = inputs_.take(heads),
                               .key = inputs_.take(pool),
                               .value = inputs_.take(pool),
                               .output = blank(heads),
                               .page_table = table,
                               .key_lengths = lengths,
                               .gate = has_gate ? inputs_.take(heads) : TensorView{}};
    };
    const int64_t keys_read = rows == kDecodeRows ? rows * keys_seen(rows) : rows;
    const int64_t bytes =
        4 * keys_read * kKvHeads * kDim + (has_gate ? 6 : 4) * element_count(heads);
    // The first sequence's last query.
    return time<AttentionPlan>(spec, bytes, make, [&](AttentionSpec&, auto& o) {
      for (TensorView* view : {&o.query, &o.output, &o.gate})
        if (view->is_set()) *view = view->slice(0, rows / batch - 1, rows / batch);
      for (TensorView* view : {&o.key, &o.value}) *view = view->slice(0, 0, pages);
      keep_first({&o.page_table, &o.key_lengths});
    });
  }

  /// With RoPE, and norms of queries and keys.
  Timing write_cache(int64_t rows, CacheWriteSpec spec) {
    spec.query_heads = 48, spec.kv_heads = 8, spec.head_dim = 128;
    const Dims queries{rows, spec.query_heads, spec.head_dim};
    const Dims keys{rows, spec.kv_heads, spec.head_dim};
    const TensorView slots = counting({rows});
    const auto norm = [&](int64_t heads) {
      return inputs_.take({(spec.norms_span_heads ? heads : 1) * spec.head_dim});
    };
    const auto make = [&](int /*copy*/) {
      return CacheWriteOperands{.query = inputs_.take(queries),
                                .key = inputs_.take(keys),
                                .value = inputs_.take(keys),
                                .query_output = blank(queries),
                                .key_cache = blank(keys),
                                .value_cache = blank(keys),
                                .slots = slots,
                                .positions = slots,
                                .cos_sin = inputs_.take({rows, spec.head_dim}),
                                .query_norm = norm(spec.query_heads),
                                .key_norm = norm(spec.kv_heads)};
    };
    const int64_t bytes = 4 * element_count(queries) + 8 * element_count(keys);
    return time<CacheWritePlan>(spec, bytes, make, [](CacheWriteSpec&, auto& o) {
      keep_first({&o.query, &o.key, &o.value, &o.query_output, &o.key_cache, &o.value_cache,
                  &o.slots, &o.positions, &o.cos_sin});
    });
  }

  /// NVFP4 experts, all of which are used. They are copies of one, which the host then holds alone.
  Timing mix(int64_t rows, MoeSpec spec) {
    constexpr int64_t kExperts = 128, kHidden = 2048, kInner = 768, kTopK = 8;
    const bool is_gated = spec.gate.function != GateFunction::ReLU2;
    const PackOptions gating{.gating = is_gated ? Gating::Halves : Gating::None};
    const MatrixView up = random_weight(WeightFormat::NVFP4, (is_gated ? 2 : 1) * kInner, kHidden);
    const MatrixView down = random_weight(WeightFormat::NVFP4, kHidden, kInner);
    const auto bank = [&](const MatrixView& matrix, const PackOptions& options) {
      return pack_bank(stream_, std::vector(kExperts, upload(stream_, matrix)), options);
    };
    std::vector<int> ids(rows * kTopK);
    for (int i = 0; i < std::ssize(ids); ++i) ids[i] = i * 37 % kExperts;
    const Dims shape{rows, kHidden};
    MoeOperands shared;
    shared.ids = to_device(stream_, host_view(ids).reshape({rows, kTopK}));
    shared.weights = inputs_.take({rows, kTopK});
    shared.gate_up = bank(up, gating), shared.down = bank(down, {});
    shared.down_alphas = constant(DType::F32, kExperts, 0x1p-8);  // Outputs near 1.
    spec.gate_up = shared.gate_up.spec(), spec.down = shared.down.spec();
    spec.top_k = kTopK, spec.max_tokens = rows;
    const auto make = [&](int copy) {
      MoeOperands own = shared;
      if (copy > 0) own.gate_up = bank(up, gating), own.down = bank(down, {});
      own.input = inputs_.take(shape), own.residual = inputs_.take(shape);
      own.output = blank(shape);
      if (spec.shared_expert)
        own.shared_output = inputs_.take(shape),
        own.shared_gate = constant(DType::BF16, kHidden, 0x1p-6);
      return own;
    };
    // With the partial results both ways.
    const int64_t bytes = kExperts * (stored_bytes(up) + stored_bytes(down)) +
                          2 * rows * kHidden * ((spec.shared_expert ? 4 : 3) + 2 * kTopK);
    return time<MoePlan>(spec, bytes, make, [&](MoeSpec& small, auto& o) {
      keep_first({&o.input, &o.weights, &o.residual, &o.output, &o.shared_output});
      o.ids = host_.allocate(DType::I32, {1, kTopK});
      host_.fill(o.ids, 0);
      o.down_alphas = o.down_alphas.slice(0, 0, kTopK);
      o.gate_up = pack_bank(host_, std::vector(kTopK, up), gating);
      o.down = pack_bank(host_, std::vector(kTopK, down), {});
      small.gate_up = o.gate_up.spec(), small.down = o.down.spec();
    });
  }

  Stream stream_;
  Stream host_ = Context::host().create_stream();
  Arena inputs_;
  Arena outputs_;
};

}  // namespace

void run_options_suite(const Stream& stream, Report& report) {
  struct Option {
    const char* name;
    OptionsSuite::Timing (OptionsSuite::*time)(int64_t rows, bool is_on);
    const char* format = "bf16";
    int64_t prefill_rows = OptionsSuite::kPrefillRows;
  };
  const auto options =
      std::to_array<Option>({{"Attention's output gate", &OptionsSuite::output_gate},
                             {"Chunked mask", &OptionsSuite::chunked_mask},
                             {"Sandwich norm", &OptionsSuite::sandwich_norm},
                             {"Q and K norms over all heads", &OptionsSuite::norms_over_all_heads},
                             {"Norm of V", &OptionsSuite::value_norm},
                             {"Gated shared expert", &OptionsSuite::shared_expert, "nvfp4", 4096},
                             {"ReLU2 experts", &OptionsSuite::relu2_experts, "nvfp4", 4096},
                             {"Soft cap of logits", &OptionsSuite::logit_cap, "bf16", 1024}});
  report.expect(2 * options.size());
  OptionsSuite suite(stream);
  Floor floor(stream);
  for (const Option& option : options) {
    for (const int64_t rows : {OptionsSuite::kDecodeRows, option.prefill_rows}) {
      const auto with = (suite.*option.time)(rows, true);
      const auto without = (suite.*option.time)(rows, false);
      const double floor_us = floor.read_us(with.bytes);
      report.add({{"suite", "options"},
                  {"format", option.format},
                  {"case", option.name},
                  {"m", rows},
                  {"us", with.us},
                  {"floor_us", floor_us},
                  {"plain_floor_us",
                   without.bytes == with.bytes ? floor_us : floor.read_us(without.bytes)},
                  {"peers", {{"plain", without.us}}}});
    }
  }
}

}  // namespace sluice::bench
