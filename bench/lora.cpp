#include "lora.hpp"

#include <cmath>
#include <numeric>

#include "core/fail.hpp"
#include "data.hpp"
#include "ops/lora/error_bound.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

constexpr int64_t kAdapters = 8;
constexpr int64_t kAdapterRank = 16;
constexpr int64_t kDecodeBatch = 32;
constexpr int64_t kPrefillTokens = 4096;

enum class Adapting { Off, OneStream, TwoBranches };

/// One projection, with copies of its weight and of its pool to rotate through.
class AdaptedProjection {
 public:
  AdaptedProjection(const Stream& stream, WeightFormat format, int64_t k,
                    const std::vector<int64_t>& widths, std::optional<Gate> gate = {})
      : stream_(stream),
        matrix_(random_weight(format, std::reduce(widths.begin(), widths.end()), k)),
        shrink_(stream, {.k = k, .rank = kAdapterRank, .parts = std::ssize(widths)}),
        expand_(stream, {.widths = widths, .rank = kAdapterRank, .gate = gate}) {}

  [[nodiscard]] int64_t weight_bytes() const { return stored_bytes(matrix_); }

  void make_copies(int count) {
    const int64_t n = matrix_.n(), k = matrix_.k(), parts = shrink_.spec().parts;
    for (int copy = 0; copy < count; ++copy) {
      const PackedWeight weight = pack(stream_, matrix_);
      copies_.push_back(
          {weight, is_gated() ? pack(stream_, matrix_, {.gating = Gating::Halves}) : weight,
           rows(kAdapters * parts * kAdapterRank, k).reshape({kAdapters, parts, kAdapterRank, k}),
           rows(kAdapters * n, kAdapterRank).reshape({kAdapters, n, kAdapterRank})});
    }
    plain_.emplace(stream_, LinearSpec{copies_[0].weight.spec(), kPrefillTokens});
    fused_.emplace(stream_, LinearSpec{copies_[0].fused.spec(), kPrefillTokens});
    scales_ = stream_.allocate(DType::F32, {kAdapters});
    stream_.fill(scales_, 0x1p-8);
  }

  /// Outputs start as NaN.
  void set_batch(const TensorView& adapters) {
    const int64_t tokens = adapters.size();
    const auto blank = [&](const Dims& shape) {
      TensorView all = stream_.allocate(DType::BF16, shape);
      stream_.fill(all, NAN);
      return all;
    };
    adapters_ = adapters;
    input_ = rows(tokens, matrix_.k());
    shrunk_ = blank({tokens, shrink_.spec().parts, kAdapterRank});
    base_ = blank({tokens, matrix_.n()});
    residual_ = rows(tokens, matrix_.n());
    adapted_residual_ = blank(base_.shape);
    output_ = is_gated() ? blank({tokens, matrix_.n() / 2}) : base_;
  }

  [[nodiscard]] int64_t bytes(Adapting adapting) const {
    const int64_t pool = copies_[0].a.size_bytes() + copies_[0].b.size_bytes();
    return weight_bytes() + input_.size_bytes() + output_.size_bytes() +
           (adapting == Adapting::Off ? 0 : pool);
  }

  void enqueue(Adapting adapting, int copy, const Stream& side) const {
    const Copy& own = copies_[copy];
    if (adapting == Adapting::Off)
      return fused_->execute(stream_, {.input = input_, .weight = own.fused, .output = output_});
    const bool forks = adapting == Adapting::TwoBranches;
    if (forks) side.wait(stream_.record());
    shrink_.execute(forks ? side : stream_,
                    {input_, own.a, scales_, adapters_, no_ranks_, shrunk_});
    if (joins_at_norm(adapting))
      expand_.execute(side, {shrunk_, own.b, adapters_, no_ranks_, residual_, adapted_residual_});
    plain_->execute(stream_, {.input = input_, .weight = own.weight, .output = base_});
    if (forks) stream_.wait(side.record());
    if (!joins_at_norm(adapting))
      expand_.execute(stream_, {shrunk_, own.b, adapters_, no_ranks_, base_, output_});
  }

  /// Of what the last copy wrote. The base is computed again, since the expand may overwrite it.
  void check(Adapting adapting) const {
    const Copy& own = copies_.back();
    const LinearOperands base{.input = input_,
                              .weight = own.weight,
                              .output = stream_.allocate(DType::BF16, base_.shape)};
    plain_->execute(stream_, base);
    const auto require_right = [&](const char* what, const LinearError& error) {
      if (error.is_within_bound()) return;
      throw std::runtime_error(concat("wrong ", what, " of ", own.weight.spec(), " at ",
                                      adapters_.size(), " tokens: column ", error.worst_column,
                                      " is off by ", error.worst_share_of_bound, " bounds"));
    };
    require_right("base", check_samples(stream_, base, matrix_));
    const auto host = [&](const TensorView& view) { return to_host(stream_, view); };
    const TensorView a = host(own.a), b = host(own.b);
    for (const int64_t token : {int64_t{0}, adapters_.size() / 2 + 3, adapters_.size() - 1}) {
      const auto row = [&](const TensorView& view) {
        return host(view.slice(0, token, token + 1));
      };
      if (adapting == Adapting::Off) {
        require_right("output", check_ends(row(input_), row(output_)));
        continue;
      }
      require_right("shrink",
                    lora::check_shrink(shrink_.spec(), {row(input_), a, host(scales_),
                                                        row(adapters_), no_ranks_, row(shrunk_)}));
      require_right("expand", lora::check_expand(
                                  expand_.spec(),
                                  {row(shrunk_), b, row(adapters_), no_ranks_,
                                   row(joins_at_norm(adapting) ? residual_ : base.output),
                                   row(joins_at_norm(adapting) ? adapted_residual_ : output_)}));
    }
  }

 private:
  struct Copy {
    PackedWeight weight;
    PackedWeight fused;  ///< With the gate in its epilogue, as a layer with no adapters has it.
    TensorView a;
    TensorView b;
  };

  [[nodiscard]] bool is_gated() const { return expand_.spec().gate.has_value(); }
  /// The next norm adds a projection of one part to the residual, which the adapter can go into.
  [[nodiscard]] bool joins_at_norm(Adapting adapting) const {
    return adapting == Adapting::TwoBranches && shrink_.spec().parts == 1;
  }
  [[nodiscard]] TensorView rows(int64_t count, int64_t width) const {
    return random_activations(stream_, DType::BF16, count, width);
  }

  /// The last columns of one row with no adapter.
  [[nodiscard]] LinearError check_ends(const TensorView& input, const TensorView& output) const {
    constexpr int64_t kColumns = 128;
    const int64_t width = output.shape[1];
    LinearResult result{.input = input,
                        .gating = is_gated() ? Gating::Halves : Gating::None,
                        .output = output.slice(1, width - kColumns, width)};
    for (int64_t end = width; end <= matrix_.n(); end += width)
      result.weights.push_back(slice_rows(matrix_, end - kColumns, end));
    return check_linear(result);
  }

  Stream stream_;
  MatrixView matrix_;
  LoraShrinkPlan shrink_;
  LoraExpandPlan expand_;
  std::optional<LinearPlan> plain_, fused_;
  std::vector<Copy> copies_;
  TensorView scales_, adapters_, no_ranks_, input_, shrunk_, base_, output_, residual_,
      adapted_residual_;
};

/// The norms, RoPE, the cache write and attention, which adapters do not touch. They have rows of
/// their own, and wait for the projections only by the stream's order.
class RestOfLayer {
 public:
  RestOfLayer(const Stream& stream, int64_t tokens, int64_t batch, int64_t context, int copies)
      : stream_(stream),
        norm_(stream, {.k = kHidden, .max_rows = tokens}),
        write_(stream, {.query_heads = kHeads, .kv_heads = kKvHeads, .head_dim = kHeadDim}),
        attention_(stream, {kHeads, kKvHeads, kHeadDim, tokens, batch, context, kPageSize}) {
    const auto rows = [&](const Dims& shape, DType dtype = DType::BF16) {
      return random_activations(stream, dtype, shape[0], element_count(shape) / shape[0])
          .reshape(shape);
    };
    const int64_t pages = batch * context / kPageSize, each = tokens / batch;
    std::vector<int> table(pages), slots(tokens), positions(tokens);
    std::iota(table.begin(), table.end(), 0);
    for (int64_t token = 0; token < tokens; ++token) {
      positions[token] = static_cast<int>(context - each + token % each);
      slots[token] = static_cast<int>(token / each * context) + positions[token];
    }
    const std::vector<int> lengths(batch, static_cast<int>(context));
    const Dims hidden{tokens, kHidden}, queries{tokens, kHeads, kHeadDim};
    norms_ = {rows(hidden), rows(hidden), rows({kHidden}), rows(hidden), rows(hidden)};
    for (int copy = 0; copy < copies; ++copy) {
      writes_.push_back({.query = rows(queries),
                         .key = rows({tokens, kKvHeads, kHeadDim}),
                         .value = rows({tokens, kKvHeads, kHeadDim}),
                         .query_output = rows(queries),
                         .key_cache = rows({pages, kPageSize, kKvHeads, kHeadDim}),
                         .value_cache = rows({pages, kPageSize, kKvHeads, kHeadDim}),
                         .slots = to_device(stream, host_view(slots)),
                         .positions = to_device(stream, host_view(positions)),
                         .cos_sin = rows({context, kHeadDim}, DType::F32)});
      const CacheWriteOperands& own = writes_.back();
      attentions_.push_back(
          {.query = own.query_output,
           .key = own.key_cache,
           .value = own.value_cache,
           .output = rows(queries),
           .page_table = to_device(stream, host_view(table)).reshape({batch, pages / batch}),
           .key_lengths = to_device(stream, host_view(lengths))});
    }
  }

  void enqueue_before(size_t projection, int copy) const {
    if (projection % 2 == 0) norm_.execute(stream_, norms_);
    if (projection != 1) return;
    write_.execute(stream_, writes_[copy]);
    attention_.execute(stream_, attentions_[copy]);
  }

  [[nodiscard]] int64_t bytes() const {
    return 2 * writes_[0].key_cache.size_bytes() + 8 * norms_.input.size_bytes();
  }

 private:
  static constexpr int64_t kHidden = 4096, kHeads = 32, kKvHeads = 8, kHeadDim = 128;
  static constexpr int64_t kPageSize = 64;

  Stream stream_;
  RmsNormPlan norm_;
  CacheWritePlan write_;
  AttentionPlan attention_;
  RmsNormOperands norms_;
  std::vector<CacheWriteOperands> writes_;
  std::vector<AttentionOperands> attentions_;
};

/// In decode neighbours differ. In prefill each adapter has one prompt, and those start mid-window.
TensorView timed_adapters(const Stream& stream, int64_t tokens) {
  std::vector<int> ids(tokens);
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t sequence = tokens == kDecodeBatch ? token : token / (tokens / kAdapters + 5);
    ids[token] = static_cast<int>(sequence % kAdapters);
  }
  return to_device(stream, host_view(ids));
}

}  // namespace

void run_lora_suite(const Stream& stream, Report& report) {
  constexpr auto kCases =
      std::to_array<std::pair<const char*, Adapting>>({{"no adapters", Adapting::Off},
                                                       {"one stream", Adapting::OneStream},
                                                       {"two branches", Adapting::TwoBranches}});
  report.expect(4 * kCases.size());
  Floor floor(stream);
  const Stream side = stream.context().create_stream();
  for (const WeightFormat format : {WeightFormat::BF16, WeightFormat::NVFP4}) {
    std::vector<AdaptedProjection> layer{{stream, format, 4096, {4096, 1024, 1024}},
                                         {stream, format, 4096, {4096}},
                                         {stream, format, 4096, {14336, 14336}, Gate{}},
                                         {stream, format, 14336, {4096}}};
    int64_t weight_bytes = 0;
    for (const AdaptedProjection& each : layer) weight_bytes += each.weight_bytes();
    const int copies = rotation_count(weight_bytes);
    for (AdaptedProjection& each : layer) each.make_copies(copies);

    for (const int64_t tokens : {kDecodeBatch, kPrefillTokens}) {
      const bool is_decode = tokens == kDecodeBatch;
      const int64_t batch = is_decode ? kDecodeBatch : kAdapters;
      const RestOfLayer rest(stream, tokens, batch, is_decode ? 1024 : tokens / batch, copies);
      double plain_us = 0;
      for (const auto& [label, adapting] : kCases) {
        for (AdaptedProjection& each : layer) each.set_batch(timed_adapters(stream, tokens));
        const double us = time_us(stream, copies, [&, way = adapting](int copy) {
          for (size_t index = 0; index < layer.size(); ++index) {
            rest.enqueue_before(index, copy);
            layer[index].enqueue(way, copy, side);
          }
        });
        int64_t bytes = rest.bytes();
        for (const AdaptedProjection& each : layer) {
          each.check(adapting);
          bytes += each.bytes(adapting);
        }
        if (adapting == Adapting::Off) plain_us = us;
        report.add({{"suite", "lora"},
                    {"format", name(format)},
                    {"case", label},
                    {"m", tokens},
                    {"batch", batch},
                    {"adapters", adapting == Adapting::Off ? 0 : kAdapters},
                    {"rank", kAdapterRank},
                    {"us", us},
                    {"added_us", us - plain_us},
                    {"floor_us", floor.read_us(bytes)},
                    {"peers", Row::object()}});
      }
    }
  }
}

}  // namespace sluice::bench
