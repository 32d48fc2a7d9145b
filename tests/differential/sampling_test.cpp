// Sampling with every option. Where fp32 cannot tell which side of top-p or min-p a token is on,
// either is right, so the reference runs again with those nudged each way.

#include <gmock/gmock.h>

#include <cmath>

#include "differential/trial.hpp"

namespace sluice::differential_sampling_test {
namespace {

using namespace test;

template <class Draw>
TensorView drawn_indices(DType dtype, const Dims& shape, Draw draw) {
  std::vector<int64_t> values(element_count(shape));
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = draw(i);
  return index_tensor(dtype, values).reshape(shape);
}

TensorView blank_indices(Trial& trial, const Dims& shape) {
  return drawn_indices(trial.index_type(), shape, [](int64_t) { return 77; });
}

Dims with_axis(const Dims& shape, int64_t last) {
  return shape.rank() == 1 ? Dims{shape[0], last} : Dims{shape[0], shape[1], last};
}

/// Peaked or flat, and perhaps all negative, full of ties or mostly masked. Token 0 is possible.
TensorView random_logits(Trial& trial, DType dtype, const Dims& shape) {
  const Values normal = values_of(trial.normal(DType::F32, shape));
  const double spread = trial.pick({0.3, 3.0, 3.0});
  const double offset = trial.pick({0, 0, -20, 100});
  const bool has_ties = trial.between(0, 5) == 0;
  const int64_t masked_share = trial.pick({0, 0, 1, 9});
  return generate(dtype, shape, [&](int64_t i) {
    if (i % shape[shape.rank() - 1] != 0 && trial.between(0, 9) < masked_share) {
      return trial.pick<double>({-INFINITY, NAN});
    }
    return offset + (has_ties ? std::round(spread * normal[i]) : spread * normal[i]);
  });
}

template <class Operands>
void add_top(Trial& trial, Operands& o, const Dims& positions) {
  if (trial.between(0, 2) == 0) return;
  const Dims shape = with_axis(positions, trial.between(1, 20));
  o.top_tokens = blank_indices(trial, shape);
  o.top_logprobs = filled(DType::F32, shape, NAN);
}

template <class Operands>
void add_options(Trial& trial, Operands& o, const Dims& positions, int64_t vocabulary) {
  const int64_t rows = positions[0];
  const auto some = [&](std::initializer_list<double> choices) {
    return trial.maybe(generate(DType::F32, {rows}, [&](int64_t) { return trial.pick(choices); }));
  };
  if (trial.between(0, 7) > 0) {
    o.seeds =
        drawn_indices(DType::I64, {rows}, [&](int64_t) { return trial.between(0, 1LL << 62); });
    o.temperature = some({0, 0.2, 0.7, 1, 3});
    o.top_k = trial.maybe(drawn_indices(trial.index_type(), {rows}, [&](int64_t) {
      return trial.pick({0, 0, 1, 2, 50, 256, 900});
    }));
    o.top_p = some({1, 0.93, 0.31, 0.001});
    o.min_p = some({0, 0.001, 0.1, 1});
  }
  if (trial.coin()) {
    o.token_counts = drawn_indices(DType::I32, {rows, vocabulary}, [&](int64_t) {
      return trial.between(0, 9) == 0 ? trial.between(-1, 4) : 0;
    });
    o.repetition_penalty = some({1, 0.9, 1.3});
    o.frequency_penalty = some({0, -0.1, 0.3});
    o.presence_penalty = some({0, 1.5});
    o.count_slots = trial.maybe(drawn_indices(trial.index_type(), {rows}, [&](int64_t row) {
      return trial.between(0, 5) == 0 ? -1 : row;
    }));
  }
  if (trial.coin()) {
    const Dims shape{rows, trial.extent(20, 1024)};
    o.bias_tokens = drawn_indices(trial.index_type(), shape,
                                  [&](int64_t) { return trial.between(-1, vocabulary - 1); });
    o.bias_values = trial.normal(DType::F32, shape);
  }
  if (trial.coin()) {
    const int64_t words = (vocabulary + 31) / 32;
    const int64_t one_in = trial.pick({1, 1, 100});
    o.token_mask = drawn_indices(DType::I32, with_axis(positions, words), [&](int64_t i) {
      const int64_t bits = trial.between(1, one_in) == 1 ? trial.between(INT32_MIN, INT32_MAX) : 0;
      return i % words == 0 ? bits | 1 : bits;
    });
  }
  o.tokens = blank_indices(trial, positions);
  o.logprobs = trial.maybe(filled(DType::F32, positions, NAN));
  add_top(trial, o, positions);
}

/// One sequence's part of a contiguous host tensor.
Values numbers_of(const TensorView& view, int64_t sequence) {
  const TensorView part = view.slice(0, sequence, sequence + 1);
  if (view.dtype == DType::F32) return values_of(part);
  const auto* words = static_cast<const int*>(part.data);
  return {words, words + part.size_bytes() / 4};
}

/// Says where a sequence's outputs first differ, or nothing.
template <class Plan>
std::string difference(typename Plan::Operands actual, typename Plan::Operands expected,
                       int64_t sequence) {
  for (const OperandInfo& row : Plan::operands()) {
    const TensorView& view = row.in<TensorView>(&actual);
    if (!row.is_written || !view.is_set()) continue;
    const Values got = numbers_of(view, sequence);
    const Values wanted = numbers_of(row.in<TensorView>(&expected), sequence);
    for (size_t i = 0; i < got.size(); ++i) {
      const bool is_rounded = view.dtype == DType::F32 && std::isfinite(wanted[i]);
      const double bound = is_rounded ? 5e-5 + 1e-6 * std::abs(wanted[i]) : 0;
      if (got[i] == wanted[i] || std::abs(got[i] - wanted[i]) <= bound) continue;
      return concat(row.name, "[", i, "] is ", got[i], ", and not ", wanted[i]);
    }
  }
  return "";
}

template <class Plan>
void compare(Trial& trial, const typename Plan::Spec& spec, const typename Plan::Operands& given) {
  const auto mapped = [](typename Plan::Operands operands, const auto& change) {
    for (const OperandInfo& row : Plan::operands()) {
      auto& view = row.in<TensorView>(&operands);
      if (view.is_set()) view = change(row, view);
    }
    return operands;
  };
  const auto reference = [&](double nudge) {
    auto host = mapped(given, [&](const OperandInfo& row, const TensorView& view) {
      if (row.name != "top_p" && row.name != "min_p")
        return row.is_written ? contiguous_copy(view) : view;
      const Values values = values_of(view);
      return generate(DType::F32, view.shape, [&](int64_t i) { return values[i] * (1 + nudge); });
    });
    Plan(trial.host, spec).execute(trial.host, host);
    return host;
  };
  auto actual = mapped(given, [&](const auto&, const auto& view) { return trial.scatter(view); });
  Plan(trial.stream, spec).execute(trial.stream, actual);
  actual = mapped(actual, [&](const auto&, const auto& view) { return trial.gather(view); });

  std::vector expected{reference(0)};
  for (int64_t sequence = 0; sequence < given.logits.shape[0]; ++sequence) {
    const std::string found = difference<Plan>(actual, expected[0], sequence);
    if (found.empty()) continue;
    if (expected.size() == 1) expected.insert(expected.end(), {reference(1e-5), reference(-1e-5)});
    if (difference<Plan>(actual, expected[1], sequence).empty()) continue;
    if (difference<Plan>(actual, expected[2], sequence).empty()) continue;
    std::string operands;
    mapped(given, [&](const OperandInfo& row, const TensorView& view) {
      operands += concat("\n  ", row.name, " ", view);
      if (view.rank() == 1 && !row.is_written)
        operands += concat(" = ", numbers_of(view, sequence)[0]);
      return view;
    });
    FAIL() << "sequence " << sequence << ": " << found << operands;
  }
}

TEST_P(Differential, SampleWithOptions) {
  run_trials(80, [](Trial& trial) {
    SampleSpec spec{.vocabulary = trial.extent(300, 200'000),
                    .logits = trial.float_type(),
                    .processed_logprobs = trial.coin()};
    const int64_t rows = trial.extent(5, std::min<int64_t>(300, 400'000 / spec.vocabulary));
    spec.max_rows = rows + trial.between(0, 3);
    const Dims shape{rows, spec.vocabulary};
    trial.note(spec.logits, shape, ", processed ", spec.processed_logprobs);
    SampleOperands o{.logits = random_logits(trial, spec.logits, shape)};
    add_options(trial, o, {rows}, spec.vocabulary);
    if (trial.between(0, 3) == 0) o.probabilities = filled(DType::F32, shape, NAN);
    compare<SamplePlan>(trial, spec, o);
  });
}

TEST_P(Differential, RejectionSample) {
  run_trials(80, [](Trial& trial) {
    RejectionSampleSpec spec{.vocabulary = trial.extent(100, 100'000),
                             .logits = trial.float_type(),
                             .processed_logprobs = trial.coin()};
    const int64_t vocabulary = spec.vocabulary;
    const int64_t drafts = trial.extent(6, std::clamp<int64_t>(400'000 / vocabulary, 1, 255));
    const int64_t sequences =
        trial.extent(4, std::clamp<int64_t>(200'000 / vocabulary / drafts, 1, 200));
    spec.max_sequences = sequences;
    const Dims shape{sequences, drafts + 1, vocabulary};
    trial.note(spec.logits, shape, ", processed ", spec.processed_logprobs);
    RejectionSampleOperands o{.logits = random_logits(trial, spec.logits, shape)};
    add_options(trial, o, {sequences, drafts + 1}, vocabulary);

    // Each draft is drawn from its parent's raw logits, so that many are accepted.
    const bool is_tree = trial.coin();
    std::vector<int64_t> parents;
    const TensorView rows = host_tensor(spec.logits, {sequences * drafts, vocabulary});
    for (int64_t i = 0; i < sequences * drafts; ++i) {
      parents.push_back(is_tree ? trial.between(-1, (i % drafts + 1) / 2 - 1) : i % drafts - 1);
      const int64_t row = i / drafts * (drafts + 1) + parents.back() + 1;
      trial.host.copy(
          rows.slice(0, i, i + 1),
          o.logits.reshape({sequences * (drafts + 1), vocabulary}).slice(0, row, row + 1));
    }
    const SampleOperands drafted{
        .logits = rows,
        .seeds = index_tensor(DType::I64, permutation(trial, sequences * drafts)),
        .temperature = filled(DType::F32, {sequences * drafts}, trial.pick({0.1, 0.8})),
        .tokens = host_tensor(DType::I32, {sequences * drafts}),
        .probabilities = host_tensor(DType::F32, rows.shape)};
    SamplePlan(trial.host, {vocabulary, spec.logits, false, sequences * drafts})
        .execute(trial.host, drafted);
    o.draft_tokens = drawn_indices(trial.index_type(), {sequences, drafts}, [&](int64_t i) {
      return trial.between(0, 15) == 0 ? -1 : static_cast<const int*>(drafted.tokens.data)[i];
    });
    if (is_tree)
      o.draft_parents = index_tensor(trial.index_type(), parents).reshape({sequences, drafts});
    if (trial.between(0, 2) > 0) {
      o.draft_probabilities = drafted.probabilities.reshape({sequences, drafts, vocabulary});
    }
    o.rejected = trial.maybe(blank_indices(trial, {sequences}));
    o.path = trial.maybe(blank_indices(trial, {sequences, drafts}));
    o.last_tokens = trial.maybe(blank_indices(trial, {sequences}));
    compare<RejectionSamplePlan>(trial, spec, o);
  });
}

TEST_P(Differential, Logprobs) {
  run_trials(30, [](Trial& trial) {
    const LogprobsSpec spec{trial.extent(300, 200'000), trial.float_type()};
    const int64_t rows = trial.extent(5, std::min<int64_t>(300, 400'000 / spec.vocabulary));
    trial.note(spec.logits, Dims{rows, spec.vocabulary});
    LogprobsOperands o{
        random_logits(trial, spec.logits, {rows, spec.vocabulary}),
        drawn_indices(trial.index_type(), {rows},
                      [&](int64_t) { return trial.between(-1, spec.vocabulary - 1); }),
        filled(DType::F32, {rows}, NAN)};
    add_top(trial, o, {rows});
    compare<LogprobsPlan>(trial, spec, o);
  });
}

}  // namespace
}  // namespace sluice::differential_sampling_test
