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
    shrink_.execute(forks ? side : stream_, {input_, own.a, scales_, adapters_, {}, shrunk_});
    plain_->execute(stream_, {.input = input_, .weight = own.weight, .output = base_});
    if (forks) stream_.wait(side.record());
    expand_.execute(stream_, {shrunk_, own.b, adapters_, {}, base_, output_});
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
      require_right(
          "shrink",
          lora::check_shrink(shrink_.spec(),
                             {row(input_), a, host(scales_), row(adapters_), {}, row(shrunk_)}));
      require_right("expand",
                    lora::check_expand(
                        expand_.spec(),
                        {row(shrunk_), b, row(adapters_), {}, row(base.output), row(output_)}));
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
  TensorView scales_, adapters_, input_, shrunk_, base_, output_;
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
  constexpr auto kCases = std::to_array<std::pair<const char*, Adapting>>(
      {{"projections only, no adapters", Adapting::Off},
       {"projections only, one stream", Adapting::OneStream},
       {"projections only, two branches", Adapting::TwoBranches}});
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
      double plain_us = 0;
      for (const auto& [label, adapting] : kCases) {
        for (AdaptedProjection& each : layer) each.set_batch(timed_adapters(stream, tokens));
        const double us = time_us(stream, copies, [&, way = adapting](int copy) {
          for (const AdaptedProjection& each : layer) each.enqueue(way, copy, side);
        });
        int64_t bytes = 0;
        for (const AdaptedProjection& each : layer) {
          each.check(adapting);
          bytes += each.bytes(adapting);
        }
        if (adapting == Adapting::Off) plain_us = us;
        report.add({{"suite", "lora"},
                    {"format", name(format)},
                    {"case", label},
                    {"m", tokens},
                    {"batch", tokens == kDecodeBatch ? kDecodeBatch : kAdapters},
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
