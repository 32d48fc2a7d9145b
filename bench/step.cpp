#include "step.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "core/fail.hpp"
#include "data.hpp"
#include "examples/decoder/decoder.hpp"
#include "left_out.hpp"
#include "random_model.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

/// A timed run has so many steps, with the stated context at its middle.
constexpr int kSteps = 16;
constexpr int kRuns = 7;

struct StepCase {
  std::string_view model;
  WeightFormat format;
  double percent = 0;  ///< The floor's share of a step at batch 1 that it should reach.
};

constexpr StepCase kTargets[] = {{"llama-3.1-8b", WeightFormat::BF16, 80},
                                 {"llama-3.1-8b", WeightFormat::NVFP4, 65},
                                 {"llama-3.2-1b", WeightFormat::BF16, 63},
                                 {"gpt-oss-20b", WeightFormat::MXFP4, 54},
                                 {"qwen3-30b-a3b", WeightFormat::NVFP4, 28}};

template <class T>
Buffer<T> fetch(const Stream& stream, const TensorView& view) {
  return Buffer<T>(to_host(stream, view));
}

void check_step(const Stream& stream, const decoder::Decoder& decoder) {
  const Buffer<float> logits = fetch<float>(stream, decoder.logits());
  const Buffer<int> tokens = fetch<int>(stream, decoder.tokens());
  const int64_t vocabulary = decoder.logits().shape[1];
  for (int64_t index = 0; index < tokens.size(); ++index) {
    const std::span row(logits.data() + index * vocabulary, vocabulary);
    const auto [least, most] = std::ranges::minmax(row);
    if (!std::ranges::all_of(row, [](float logit) { return std::isfinite(logit); }) ||
        least == most || row[tokens.data()[index]] != most) {
      throw std::runtime_error(concat("wrong logits or token in row ", index, " of a step"));
    }
  }
}

/// Weights, of the experts only those that the last step chose, and the keys and values in sight.
int64_t step_bytes(const Stream& stream, const RandomModel& model, const decoder::Decoder& decoder,
                   int64_t context) {
  const decoder::Config& config = model.config;
  const int64_t batch = decoder.tokens().size();
  int64_t bytes = model.shared_bytes;
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    const decoder::LayerConfig& own = config.layers[layer];
    const int64_t keys = own.window > 0 ? std::min(own.window, context) : context;
    bytes += byte_size(DType::BF16, batch * keys * own.kv_heads * (own.head_dim + own.value_dim));
    if (config.routing.top_k == 0) continue;
    const Buffer<int> ids = fetch<int>(stream, decoder.routes(layer).slice(0, 0, batch));
    bytes += std::ssize(std::set(ids.data(), ids.data() + ids.size())) * model.expert_bytes;
  }
  return bytes;
}

struct Measurement {
  double us;
  int64_t bytes;
  Row parts{};
};

/// What a step spends time on, and a word in the names of those kernels.
constexpr std::pair<const char*, const char*> kParts[] = {{"cache_writes_us", "cache_write"},
                                                          {"attention_us", "decode"},
                                                          {"routing_us", "route"},
                                                          {"expert_sums_us", "moe_sum"},
                                                          {"sampling_us", "sample"}};

Measurement measure(const Stream& stream, const RandomModel& model, int64_t batch, int64_t context,
                    bool invariant) {
  const int64_t cached = context - kSteps / 2;
  decoder::Decoder decoder(
      stream, model.config, model.weights,
      {.batch = batch, .context = cached + kSteps, .batch_invariant = invariant});
  std::minstd_rand random(1);
  std::vector prompts(batch, decoder::Tokens(cached + 1));
  for (decoder::Tokens& prompt : prompts) {
    for (int& token : prompt) token = random() % decoder.logits().shape[1];
  }
  decoder.prefill(prompts);

  const auto capture = [&] { return stream.capture([&] { decoder.step(); }); };
  const auto median_us = [&](const Graph& step, int runs) {
    std::vector<double> times;
    for (int run = 0; run < runs; ++run) {
      stream.fill(decoder.lengths(), cached - 1);
      step.launch(stream);
      const Event start = stream.record({.timing = true});
      for (int index = 0; index < kSteps; ++index) step.launch(stream);
      const Event end = stream.record({.timing = true});
      stream.synchronize();
      times.push_back(1e6 * end.seconds_since(start) / kSteps);
    }
    std::ranges::sort(times);
    return times[runs / 2];
  };
  Measurement whole{median_us(capture(), kRuns), step_bytes(stream, model, decoder, context)};
  check_step(stream, decoder);
  if (batch > 1 || invariant) return whole;
  for (const auto& [part, word] : kParts) {
    const LeftOut left_out(word);
    whole.parts[part] = whole.us - median_us(capture(), 3);
  }
  return whole;
}

std::vector<StepCase> chosen_cases(const StepCases& cases) {
  std::vector<StepCase> chosen;
  for (const ModelShape& shape : model_shapes()) {
    if (!cases.model.empty() && cases.model != shape.name) continue;
    for (const WeightFormat format : cases.formats) chosen.push_back({shape.name, format});
    if (!cases.formats.empty()) continue;
    std::ranges::copy_if(kTargets, std::back_inserter(chosen),
                         [&](const StepCase& target) { return target.model == shape.name; });
  }
  return chosen;
}

}  // namespace

void run_step_suite(const Stream& stream, const StepCases& cases, Report& report) {
  require(cases.context >= kSteps, "context: expected at least ", kSteps, ", got ", cases.context);
  const std::vector<StepCase> chosen = chosen_cases(cases);
  report.expect(std::ssize(chosen) * std::ssize(cases.batches));
  // Past a few gigabytes, the floor is in proportion to the bytes.
  constexpr int64_t kLongestRead = int64_t{1} << 32;
  Floor floor(stream);
  for (const StepCase& target : chosen) {
    const ModelShape& shape = *std::ranges::find(model_shapes(), target.model, &ModelShape::name);
    const RandomModel model = random_model(stream, shape, target.format);
    for (const int64_t batch : cases.batches) {
      const auto [us, bytes, parts] = measure(stream, model, batch, cases.context, false);
      const int64_t read = std::min(bytes, kLongestRead);
      const double floor_us = floor.read_us(read) * bytes / read;
      Row row{{"suite", "step"},
              {"case", shape.name},
              {"format", name(target.format)},
              {"m", batch},
              {"context", cases.context},
              {"us", us},
              {"floor_us", floor_us},
              {"tokens_per_s", 1e6 * batch / us},
              {"floor_percent", 100 * floor_us / us}};
      if (batch == 1 && cases.context == StepCases().context && target.percent > 0) {
        row["target_percent"] = target.percent;
      }
      if (cases.invariant)
        row["invariant_ratio"] = measure(stream, model, batch, cases.context, true).us / us;
      if (!parts.is_null()) row["parts"] = parts;
      report.add(row);
    }
  }
}

}  // namespace sluice::bench
