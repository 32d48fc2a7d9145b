#include "sample.hpp"

#include <cmath>
#include <numeric>
#include <random>

#include "core/sizes.hpp"
#include "data.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

constexpr int64_t kSampledVocabulary = 151936;
constexpr double kTargetTemperature = 0.8;

TensorView each_row(const Stream& stream, DType dtype, int64_t rows, double value) {
  TensorView vector = stream.allocate(dtype, {rows});
  stream.fill(vector, value);
  return vector;
}

TensorView seeds_from(const Stream& stream, int64_t first, int64_t rows) {
  std::vector<int64_t> seeds(rows);
  std::iota(seeds.begin(), seeds.end(), first);
  return to_device(stream, host_view(seeds));
}

/// A device matrix of i32 whose rows repeat a few random ones.
template <class Draw>
TensorView random_ints(const Stream& stream, int64_t rows, int64_t width, Draw draw) {
  std::mt19937 random(1);
  const int64_t distinct = std::min<int64_t>(rows, 8);
  std::vector<int> values(distinct * width);
  for (int& value : values) value = static_cast<int>(draw(random));
  const TensorView pattern = to_device(stream, host_view(values)).reshape({distinct, width});
  TensorView all = stream.allocate(DType::I32, {rows, width});
  for (int64_t row = 0; row < rows; row += distinct) {
    const int64_t count = std::min(distinct, rows - row);
    stream.copy(all.slice(0, row, row + count), pattern.slice(0, 0, count));
  }
  return all;
}

/// Runs the call once more, and its last row on the host.
template <class Plan>
void check_last_draw(const Stream& stream, const Plan& plan, typename Plan::Operands timed) {
  const auto last = [&](const TensorView& view) {
    return to_host(stream, view.slice(0, view.shape[0] - 1, view.shape[0]));
  };
  const auto numbers = [](const TensorView& view) {
    if (view.dtype == DType::F32) {
      const Buffer<float> floats(view);
      return std::vector<double>(floats.data(), floats.data() + floats.size());
    }
    const auto* words = static_cast<const int*>(view.data);
    return std::vector<double>(words, words + view.size_bytes() / 4);
  };
  typename Plan::Operands exact;
  for (const OperandInfo& row : Plan::operands()) {
    const TensorView& view = row.in<TensorView>(&timed);
    if (view.is_set()) row.in<TensorView>(&exact) = last(view);
  }
  plan.execute(stream, timed);
  const Stream host = Context::host().create_stream();
  Plan(host, plan.spec()).execute(host, exact);
  for (const OperandInfo& row : Plan::operands()) {
    if (!row.is_written || !row.in<TensorView>(&timed).is_set()) continue;
    const auto given = numbers(last(row.in<TensorView>(&timed)));
    const auto expected = numbers(row.in<TensorView>(&exact));
    for (size_t i = 0; i < given.size(); ++i) {
      if (given[i] == expected[i] || std::abs(given[i] - expected[i]) < 1e-4) continue;
      throw std::runtime_error(concat("wrong ", row.name, "[", i, "] for ", timed.logits,
                                      ": expected ", expected[i], ", got ", given[i]));
    }
  }
}

Row sample_row(const char* name, int64_t batch, int64_t rows, double us, double floor_us) {
  return {{"suite", "sample"}, {"case", name},        {"batch", batch},
          {"format", "bf16"},  {"m", rows},           {"n", kSampledVocabulary},
          {"us", us},          {"floor_us", floor_us}};
}

/// About 1,200 tokens have counts, 300 have a bias, and the mask allows half.
Row time_all_options(const Stream& stream, int64_t rows, Floor& floor) {
  constexpr int64_t kBiases = 300, kTop = 20, kWords = kSampledVocabulary / 32;
  const auto floats = [&](double value) { return each_row(stream, DType::F32, rows, value); };
  const int copies = rotation_count(2 * rows * kSampledVocabulary);
  const int64_t all_rows = copies * rows;
  const auto part = [&](const TensorView& all, int copy) {
    return all.slice(0, copy * rows, (copy + 1) * rows);
  };
  const TensorView logits = random_activations(stream, DType::BF16, all_rows, kSampledVocabulary);
  const SamplePlan plan(stream, {.vocabulary = kSampledVocabulary, .max_rows = rows});
  SampleOperands operands{.logits = part(logits, 0),
                          .seeds = seeds_from(stream, 1, rows),
                          .temperature = floats(kTargetTemperature),
                          .top_k = each_row(stream, DType::I32, rows, 50),
                          .top_p = floats(0.9),
                          .tokens = stream.allocate<int>(rows)};
  const double plain_us = time_us(stream, copies, [&](int copy) {
    operands.logits = part(logits, copy);
    plan.execute(stream, operands);
  });
  check_last_draw(stream, plan, operands);

  const TensorView counts = random_ints(stream, all_rows, kSampledVocabulary, [](auto& random) {
    return random() % 100 == 0 ? static_cast<int>(random() % 5) - 1 : 0;
  });
  const TensorView masks =
      random_ints(stream, all_rows, kWords, [](auto& random) { return random(); });
  operands.min_p = floats(0.05);
  operands.repetition_penalty = floats(1.1);
  operands.frequency_penalty = floats(0.1);
  operands.presence_penalty = floats(0.2);
  operands.bias_tokens = random_ints(stream, rows, kBiases,
                                     [](auto& random) { return random() % kSampledVocabulary; });
  operands.bias_values = random_activations(stream, DType::F32, rows, kBiases);
  operands.logprobs = floats(0);
  operands.top_tokens = stream.allocate(DType::I32, {rows, kTop});
  operands.top_logprobs = stream.allocate(DType::F32, {rows, kTop});
  const double us = time_us(stream, copies, [&](int copy) {
    operands.logits = part(logits, copy);
    operands.token_counts = part(counts, copy);
    operands.token_mask = part(masks, copy);
    plan.execute(stream, operands);
  });
  check_last_draw(stream, plan, operands);

  Row row = sample_row("all", rows, rows, us,
                       floor.read_us(rows * (6 * kSampledVocabulary + 4 * kWords)));
  row["target_us"] = 2 * plain_us;
  row["peers"] = {{"plain", plain_us}};
  return row;
}

/// Drafts come from the target's logits at a higher temperature, so 86% of those tried pass. The
/// floor counts all logits and probabilities, though rows past a rejection need not be read.
Row time_rejection(const Stream& stream, int64_t batch, int64_t drafts, Floor& floor) {
  const int64_t bytes = batch * kSampledVocabulary * (2 * (drafts + 1) + 4 * drafts);
  const int copies = rotation_count(batch * kSampledVocabulary * 2 * drafts);
  const int64_t rows = copies * batch * (drafts + 1);
  const SampleOperands drafted{
      .logits = random_activations(stream, DType::BF16, rows, kSampledVocabulary),
      .seeds = seeds_from(stream, batch + 1, rows),
      .temperature = each_row(stream, DType::F32, rows, 1.1),
      .tokens = stream.allocate<int>(rows),
      .probabilities = stream.allocate(DType::F32, {rows, kSampledVocabulary})};
  SamplePlan(stream, {.vocabulary = kSampledVocabulary, .max_rows = rows}).execute(stream, drafted);

  const Dims shape{copies * batch, drafts + 1, kSampledVocabulary};
  const RejectionSamplePlan plan(stream, {kSampledVocabulary, batch});
  RejectionSampleOperands operands{
      .seeds = seeds_from(stream, 1, batch),
      .temperature = each_row(stream, DType::F32, batch, kTargetTemperature),
      .tokens = stream.allocate(DType::I32, {batch, drafts + 1}),
      .rejected = stream.allocate<int>(batch)};
  const double us = time_us(stream, copies, [&](int copy) {
    const auto part = [&](const TensorView& all) {
      return all.slice(0, copy * batch, (copy + 1) * batch);
    };
    operands.logits = part(drafted.logits.reshape(shape));
    operands.draft_tokens = part(drafted.tokens.reshape({shape[0], shape[1]})).slice(1, 0, drafts);
    operands.draft_probabilities = part(drafted.probabilities.reshape(shape)).slice(1, 0, drafts);
    plan.execute(stream, operands);
  });
  check_last_draw(stream, plan, operands);
  return sample_row("reject", batch, batch * (drafts + 1), us, floor.read_us(bytes));
}

}  // namespace

void run_sample_suite(const Stream& stream, Report& report) {
  report.expect(3);
  Floor floor(stream);
  for (const int64_t rows : {1, 64}) report.add(time_all_options(stream, rows, floor));
  report.add(time_rejection(stream, 64, 4, floor));
}

}  // namespace sluice::bench
