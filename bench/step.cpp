#include "step.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <set>
#include <thread>

#include "core/fail.hpp"
#include "cublas.hpp"
#include "data.hpp"
#include "examples/decoder/decoder.hpp"
#include "random_model.hpp"
#include "timeline.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

/// A timed run has so many steps, with the stated context at its middle.
constexpr int kSteps = 16;
constexpr int kRuns = 7;

struct StepCase {
  std::string_view model;
  WeightFormat format;
  /// The floor's share of a step that it should reach, in percent, at batches 1 and 32. With none,
  /// a layer may take kLayerAllowance over the floor.
  double percents[2] = {};
};

constexpr double kLayerAllowance = 20;
constexpr StepCase kTargets[] = {{"llama-3.1-8b", WeightFormat::BF16, {90, 85}},
                                 {"llama-3.1-8b", WeightFormat::NVFP4, {78, 70}},
                                 {"llama-3.2-1b", WeightFormat::BF16, {78, 73}},
                                 {"gpt-oss-20b", WeightFormat::MXFP4, {70, 76}},
                                 {"qwen3-30b-a3b", WeightFormat::NVFP4, {42, 74}},
                                 {"deepseek-v2-lite", WeightFormat::BF16},
                                 {"qwen3.5-9b", WeightFormat::BF16}};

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

/// What a layer reads of one sequence. A recurrent state is written too.
int64_t state_bytes(const decoder::Config& config, const decoder::LayerConfig& layer,
                    int64_t context) {
  if (layer.mixing == decoder::Mixing::Recurrent) {
    const RecurrentSpec& spec = config.recurrent.spec;
    return 2 * byte_size(spec.state, spec.heads * spec.value_dim * spec.key_dim);
  }
  const int64_t keys = layer.window > 0 ? std::min(layer.window, context) : context;
  return byte_size(DType::BF16, keys * (layer.mixing == decoder::Mixing::Latent
                                            ? config.latent.latent_dim + config.latent.rotary_dim
                                            : layer.kv_heads * (layer.head_dim + layer.value_dim)));
}

/// Weights, of the experts only those that the last step chose, and the sequences' state.
int64_t step_bytes(const Stream& stream, const RandomModel& model, const decoder::Decoder& decoder,
                   int64_t context) {
  const decoder::Config& config = model.config;
  const int64_t batch = decoder.tokens().size();
  int64_t bytes = model.shared_bytes;
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    const decoder::LayerConfig& own = config.layers[layer];
    bytes += batch * state_bytes(config, own, context);
    if (own.experts == 0) continue;
    const Buffer<int> ids = fetch<int>(stream, decoder.routes(layer).slice(0, 0, batch));
    bytes += std::ssize(std::set(ids.data(), ids.data() + ids.size())) * model.expert_bytes;
  }
  return bytes;
}

std::vector<decoder::Tokens> random_prompts(const RandomModel& model, int64_t batch,
                                            int64_t length) {
  std::minstd_rand random(1);
  std::vector prompts(batch, decoder::Tokens(length));
  for (decoder::Tokens& prompt : prompts) {
    for (int& token : prompt) token = random() % model.weights.embedding.n();
  }
  return prompts;
}

/// Each run follows `prepare`, which is not timed.
double median_us(const Stream& stream, const auto& prepare, const auto& run) {
  std::vector<double> times(kRuns);
  for (double& time : times) {
    prepare();
    const Event start = stream.record({.timing = true});
    run();
    const Event end = stream.record({.timing = true});
    stream.synchronize();
    time = 1e6 * end.seconds_since(start);
  }
  std::ranges::sort(times);
  return times[kRuns / 2];
}

/// Before the timed steps, so that their mean context is the given one.
int64_t cached_tokens(int64_t context) { return context - kSteps / 2; }

decoder::Decoder prefilled(const Stream& stream, const RandomModel& model, int64_t batch,
                           int64_t context, bool invariant) {
  const int64_t cached = cached_tokens(context);
  decoder::Decoder decoder(
      stream, model.config, model.weights,
      {.batch = batch, .context = cached + kSteps, .batch_invariant = invariant});
  decoder.resume(random_prompts(model, batch, cached + 1));
  return decoder;
}

struct Measurement {
  double us;
  int64_t bytes;
};

Measurement measure(const Stream& stream, const RandomModel& model, int64_t batch, int64_t context,
                    bool invariant) {
  decoder::Decoder decoder = prefilled(stream, model, batch, context, invariant);
  const Graph step = stream.capture([&] { decoder.step(); });
  const auto rewind = [&] {
    stream.fill(decoder.lengths(), cached_tokens(context) - 1);
    step.launch(stream);
  };
  const double us = median_us(stream, rewind, [&] {
    for (int index = 0; index < kSteps; ++index) step.launch(stream);
  });
  check_step(stream, decoder);
  return {us / kSteps, step_bytes(stream, model, decoder, context)};
}

/// A stage's time is from the end of the one before to its own.
void report_timeline(const Stream& stream, const RandomModel& model, const Row& step,
                     Report& report) {
  Timeline timeline(stream);
  decoder::Decoder decoder = prefilled(stream, model, step["m"], step["context"], false);
  const std::vector<Stage> stages = timeline.record([&] { decoder.step(); }, kSteps / 2);
  check_step(stream, decoder);
  constexpr size_t kShown = 24;
  const size_t first = (stages.size() - kShown) / 2;
  const double origin = stages[first - 1].end;
  for (size_t index = first; index < first + kShown; ++index) {
    const Stage& stage = stages[index];
    report.add({{"suite", "timeline"},
                {"case", step["case"]},
                {"format", step["format"]},
                {"m", step["m"]},
                {"kernel", stage.kernel.substr(stage.kernel.find('_') + 1)},
                {"blocks", stage.blocks},
                {"us", stage.end - stages[index - 1].end},
                {"start", stage.start - origin},
                {"released", stage.released - origin},
                {"first_end", stage.first_end - origin},
                {"end", stage.end - origin}});
  }
}

const ModelShape& shape_of(std::string_view model) {
  return *std::ranges::find(model_shapes(), model, &ModelShape::name);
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
    const ModelShape& shape = shape_of(target.model);
    const RandomModel model = random_model(stream, shape, target.format);
    for (const int64_t batch : cases.batches) {
      const auto [us, bytes] = measure(stream, model, batch, cases.context, false);
      const int64_t read = std::min(bytes, kLongestRead);
      const double floor_us = floor.read_us(read) * bytes / read;
      Row row{{"suite", "step"},
              {"case", shape.name},
              {"format", name(target.format)},
              {"m", batch},
              {"layers", shape.layers},
              {"context", cases.context},
              {"us", us},
              {"floor_us", floor_us},
              {"tokens_per_s", 1e6 * batch / us},
              {"floor_percent", 100 * floor_us / us}};
      if (cases.formats.empty() && cases.context == StepCases().context &&
          (batch == 1 || batch == 32)) {
        const double percent = target.percents[batch == 32];
        if (percent > 0) row["target_percent"] = percent;
        if (percent == 0 && batch == 1)
          row["target_percent"] = 100 * floor_us / (floor_us + kLayerAllowance * shape.layers);
      }
      if (cases.invariant && !model.config.has_recurrent_layers())
        row["invariant_ratio"] = measure(stream, model, batch, cases.context, true).us / us;
      report.add(row);
      if (cases.timeline) report_timeline(stream, model, row, report);
    }
  }
}

void run_model_prefill_suite(const Stream& stream, Report& report) {
  report.expect(4);
  const ModelShape& shape = shape_of("llama-3.1-8b");
  std::optional<Cublas> cublas = Cublas::if_present(stream);
  for (const WeightFormat format : {WeightFormat::BF16, WeightFormat::NVFP4}) {
    const RandomModel model = random_model(stream, shape, format);
    for (const int64_t tokens : {2048, 8192}) {
      decoder::Decoder decoder(stream, model.config, model.weights,
                               {.context = tokens, .chunk = tokens});
      const std::vector<decoder::Tokens> prompt = random_prompts(model, 1, tokens);
      // Or the power limit would make each run depend on the one before.
      const auto rest = [&] {
        std::this_thread::sleep_for(std::chrono::microseconds(50 * tokens));
      };
      const double us = median_us(stream, rest, [&] { decoder.prefill(prompt); });
      check_step(stream, decoder);
      Row row{{"suite", "model-prefill"},
              {"case", shape.name},
              {"format", name(format)},
              {"m", tokens},
              {"us", us}};
      if (cublas) {
        const int64_t attended = shape.layers * shape.query_heads * shape.head_dim * tokens;
        const double roof =
            cublas->roof_us(DType::BF16, 1.0 * tokens * (model.active_weights + attended));
        row["roof_us"] = roof;
        row["target_us"] = 1.15 * roof;
      }
      report.add(row);
    }
  }
}

}  // namespace sluice::bench
