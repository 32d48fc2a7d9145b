#include "ops/recurrent_fixture.hpp"

#include <cmath>
#include <numeric>

#include "core/fail.hpp"

namespace sluice::test {
namespace recurrent_fixture {

TensorView mapped(const TensorView& view, const std::function<double(double)>& map) {
  const Values values = values_of(view);
  return generate(view.dtype, view.shape, [&](int64_t i) { return map(values[i]); });
}

/// Over `count` runs of `length` values, `pitch` apart. NaN if any value is.
double relative_rms(const double* actual, const double* expected, int64_t count, int64_t length,
                    int64_t pitch) {
  double errors = 0, squares = 1e-30;
  for (int64_t i = 0; i < count * length; ++i) {
    const int64_t at = i / length * pitch + i % length;
    errors += (actual[at] - expected[at]) * (actual[at] - expected[at]);
    squares += expected[at] * expected[at];
  }
  return std::sqrt(errors / squares);
}

}  // namespace recurrent_fixture

RecurrentCase::RecurrentCase(const RecurrentSpec& shape, const std::vector<int64_t>& lengths,
                             int64_t spare, uint64_t seed)
    : spec(shape), starts(lengths.size() + 1) {
  using recurrent_fixture::mapped;
  Random random(seed);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  const int64_t tokens = starts.back(), pool = std::ssize(lengths) + spare;
  spec.max_tokens = std::max({spec.max_tokens, tokens, int64_t{1}});
  spec.max_batch = std::ssize(lengths);
  const bool is_mamba = spec.rule == Recurrence::Mamba2;
  const int64_t width = spec.heads * spec.value_dim;
  const int64_t decays = spec.heads * (spec.rule == Recurrence::Kda ? spec.key_dim : 1);
  const auto floats = [&](const Dims& dims) {
    return random.normal(random.pick({DType::F32, DType::BF16, DType::F16}), dims);
  };
  std::vector<int64_t> slots(lengths.size());
  std::iota(slots.begin(), slots.end(), 0);
  operands = {.input = random.normal(spec.dtype, {tokens, spec.channels()}),
              .decay = floats({tokens, decays}),
              .state = random.normal(spec.state, {pool, spec.heads, spec.value_dim, spec.key_dim}),
              .output = filled(spec.dtype, {tokens, width}, NAN),
              .slots = integers(slots),
              .query_starts = integers(starts)};
  if (!is_mamba || spec.activated) operands.beta = floats({tokens, spec.heads});
  if (is_mamba) operands.skip = floats({spec.heads});
  if (spec.activated) {
    operands.decay = mapped(operands.decay, [](double x) { return -std::exp(2 * x - 4); });
    operands.beta = mapped(operands.beta, [](double x) { return 1 / (1 + std::exp(-x)); });
  } else {
    // From heads that forget at once to heads that remember for hundreds of tokens.
    operands.a_log = mapped(floats({spec.heads}), [](double x) { return 2 * x - 2; });
    operands.dt_bias = floats({decays});
  }
  if (spec.conv_width > 0) {
    operands.conv_weight =
        mapped(floats({spec.channels(), spec.conv_width}), [](double x) { return x / 2; });
    operands.conv_bias = floats({spec.channels()});
    operands.conv_state = random.normal(spec.dtype, {pool, spec.conv_width - 1, spec.channels()});
  }
  if (spec.norm != GatedNorm::Off) {
    operands.gate = random.normal(spec.dtype, {tokens, width});
    operands.norm_weight = floats({spec.norm == GatedNorm::AfterSilu ? width : spec.value_dim});
  }
}

RecurrentCase RecurrentCase::copy() const {
  RecurrentCase own = *this;
  for (TensorView* view : {&own.operands.output, &own.operands.state, &own.operands.conv_state})
    if (view->is_set()) *view = to_host(Context::host().create_stream(), *view);
  return own;
}

RecurrentCase RecurrentCase::part(int64_t begin, int64_t end) const {
  RecurrentCase own = *this;
  RecurrentOperands& o = own.operands;
  for (TensorView* view : {&o.input, &o.decay, &o.beta, &o.gate, &o.output})
    if (view->is_set()) *view = view->slice(0, begin, end);
  o.query_starts = o.snapshot_slots = {};
  own.starts = {0, end - begin};
  return own.copy();
}

RecurrentCase RecurrentCase::without_norm() const {
  RecurrentCase own = copy();
  own.spec.norm = GatedNorm::Off;
  own.operands.gate = own.operands.norm_weight = {};
  return own;
}

RecurrentCase RecurrentCase::expected() const {
  RecurrentCase own = copy();
  run_plan<RecurrentPlan>(Context::host().create_stream(), own.spec, own.operands);
  return own;
}

void expect_within_bound(const RecurrentCase& actual, const RecurrentCase& expected, double bound) {
  using recurrent_fixture::relative_rms;

  const RecurrentSpec& spec = actual.spec;
  const int64_t width = spec.heads * spec.value_dim, head_size = spec.value_dim * spec.key_dim;
  Values got = values_of(actual.operands.output), wanted = values_of(expected.operands.output);
  for (size_t i = 0; i + 1 < actual.starts.size(); ++i) {
    const int64_t tokens = actual.starts[i + 1] - actual.starts[i];
    for (int64_t head = 0; tokens > 0 && head < spec.heads; ++head) {
      const int64_t at = actual.starts[i] * width + head * spec.value_dim;
      ASSERT_LE(relative_rms(&got[at], &wanted[at], tokens, spec.value_dim, width), bound)
          << "the output of sequence " << i << ", head " << head;
    }
  }
  got = values_of(actual.operands.state), wanted = values_of(expected.operands.state);
  for (int64_t head = 0; head * head_size < std::ssize(got); ++head) {
    ASSERT_LE(relative_rms(&got[head * head_size], &wanted[head * head_size], 1, head_size, 0),
              bound)
        << "the state of slot " << head / spec.heads << ", head " << head % spec.heads;
  }
  if (spec.conv_width == 0) return;
  EXPECT_TRUE(bytes_of(actual.operands.conv_state) == bytes_of(expected.operands.conv_state));
}

void apply_norm(const RecurrentCase& given) {
  const RecurrentSpec& spec = given.spec;
  const bool gates_first = spec.norm == GatedNorm::AfterSilu;
  const size_t width = spec.value_dim * (gates_first ? spec.heads / spec.key_heads : 1);
  Values values = values_of(given.operands.output);
  const Values gate = values_of(given.operands.gate),
               weight = values_of(given.operands.norm_weight);
  for (size_t first = 0; first < values.size(); first += width) {
    double squares = 0;
    for (size_t i = first; i < first + width; ++i) {
      const double gated = values[i] * (spec.norm == GatedNorm::ThenSigmoid ? 1 : gate[i]) /
                           (1 + std::exp(-gate[i]));
      squares += gates_first ? gated * gated : values[i] * values[i];
      values[i] = gated * weight[i % weight.size()];
    }
    for (size_t i = first; i < first + width; ++i)
      values[i] /= std::sqrt(squares / static_cast<double>(width) + given.operands.epsilon);
  }
  encode(spec.dtype, values, given.operands.output.data);
}

std::string text_of(const RecurrentSpec& spec) {
  return concat("rule ", static_cast<int>(spec.rule), ", ", spec.heads, " heads on ",
                spec.key_heads, " of ", spec.value_dim, "x", spec.key_dim, ", convolution ",
                spec.conv_width, ", norm ", static_cast<int>(spec.norm),
                spec.activated ? ", activated, " : ", ", spec.dtype, ", state ", spec.state);
}

}  // namespace sluice::test
