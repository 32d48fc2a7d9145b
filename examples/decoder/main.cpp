// Continues prompts of token ids, one a line on stdin. Each line on stdout has the next token
// of each prompt, or -1 for one that has stopped. chat.py does the same for text.

#include <CLI/CLI.hpp>
#include <chrono>
#include <fstream>
#include <iostream>
#include <sstream>

#include "speculation.hpp"
#include "transcript.hpp"

namespace {

struct Options {
  std::string model;
  std::string device = sluice::device_count() > 0 ? "cuda" : "host";
  int64_t tokens = 256;
  int64_t chunk = 512;
  std::vector<int> stops;
  decoder::Sampling sampling;
  std::string logits_file;
  bool batch_invariant = false;
  std::string draft;
  int64_t draft_tokens = 4;
};

std::vector<decoder::Tokens> read_prompts(std::istream& input) {
  std::vector<decoder::Tokens> prompts;
  for (std::string line; std::getline(input, line);) {
    std::istringstream words(line);
    decoder::Tokens prompt;
    for (int token = 0; !(words >> std::ws).eof(); prompt.push_back(token)) {
      if (!(words >> token))
        throw std::runtime_error("stdin: expected token ids, got " + line.substr(0, 80));
    }
    if (!prompt.empty()) prompts.push_back(std::move(prompt));
  }
  if (prompts.empty()) throw std::runtime_error("stdin: expected a line of token ids, got none");
  return prompts;
}

/// Appends rows of logits to a file, as f32. Nothing if there is no file.
decoder::LogitsVisitor logits_writer(const sluice::Stream& stream, const std::string& path) {
  if (path.empty()) return {};
  const auto file = std::make_shared<std::ofstream>(path, std::ios::binary);
  return [=](const sluice::TensorView& logits) {
    std::vector<float> values(logits.size());
    stream.copy_blocking(sluice::host_view(values).reshape(logits.shape), logits);
    if (!file->write(reinterpret_cast<const char*>(values.data()), logits.size_bytes()).flush()) {
      throw std::runtime_error("--logits: cannot write to " + path);
    }
  };
}

/// Launches steps until the transcript is complete. Each leaves a sequence's new tokens in its row
/// of `results`.
void generate(const sluice::Stream& stream, const sluice::TensorView& results,
              decoder::Transcript& transcript, const std::function<void()>& launch_step) {
  // The next step is enqueued before this one's tokens are read, so the device never waits.
  const std::array mailboxes{stream.context().allocate_pinned(results.dtype, results.shape),
                             stream.context().allocate_pinned(results.dtype, results.shape)};
  const auto enqueue = [&](int64_t index) {
    launch_step();
    stream.copy(mailboxes[index % 2], results);
  };

  const auto start = std::chrono::steady_clock::now();
  int64_t steps = 0;
  for (enqueue(0); !transcript.is_complete(); ++steps) {
    if (steps + 1 < transcript.most_tokens()) enqueue(steps + 1);
    transcript.add(mailboxes[steps % 2].wait_for<int>());
  }
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  stream.synchronize();
  std::cerr << "\n"
            << steps << " steps on " << stream.context().properties().name << ", "
            << steps / time.count() << " a second\n";
}

void run(const Options& options) {
  const auto checkpoint = sluice::Checkpoint::open(options.model);
  const decoder::Config config = decoder::parse_config(checkpoint.config_text());
  const std::vector<decoder::Tokens> prompts = read_prompts(std::cin);
  const auto context = options.device == "host" ? sluice::Context::host() : sluice::Context::cuda();
  const sluice::Stream stream = context.create_stream();

  const int64_t longest = std::ssize(std::ranges::max(prompts, {}, &decoder::Tokens::size));
  const decoder::Limits limits{.batch = std::ssize(prompts),
                               .context = longest + options.tokens,
                               .chunk = options.chunk,
                               .batch_invariant = options.batch_invariant};
  decoder::Transcript transcript(std::cout, limits.batch, options.tokens, options.stops);

  if (options.draft.empty()) {
    const auto visit_logits = logits_writer(stream, options.logits_file);
    decoder::Decoder model(stream, config, decoder::load_weights(stream, checkpoint, config),
                           limits);
    model.set_sampling(options.sampling);
    model.prefill(prompts, visit_logits);
    const sluice::Graph step = stream.capture([&] { model.step(); });
    generate(stream, model.tokens(), transcript, [&] {
      step.launch(stream);
      if (visit_logits) visit_logits(model.logits());
    });
    return;
  }
  decoder::Speculator model(stream, checkpoint, sluice::Checkpoint::open(options.draft), limits,
                            options.draft_tokens);
  model.set_sampling(options.sampling);
  model.prefill(prompts);
  const sluice::Graph step = stream.capture([&] { model.step(); });
  generate(stream, model.tokens(), transcript, [&] {
    for (int64_t row = 0; row < limits.batch; ++row)
      if (transcript.has_ended(row)) model.take_back_step(row);
    step.launch(stream);
  });
  std::cerr << 100 * (transcript.tokens_per_step() - 1) / static_cast<double>(options.draft_tokens)
            << "% of drafts accepted, " << transcript.tokens_per_step() << " tokens a step\n";
}

}  // namespace

int main(int argc, char** argv) try {
  Options options;
  CLI::App app("Continues prompts of token ids, one a line on stdin.");
  app.option_defaults()->always_capture_default();
  app.add_option("model", options.model, "A Hugging Face folder")->required();
  app.add_option("--device", options.device)->check(CLI::IsMember({"cuda", "host"}));
  app.add_option("--tokens", options.tokens, "The most to generate")->check(CLI::Range(1, 1 << 20));
  app.add_option("--chunk", options.chunk, "Prefilled at once")->check(CLI::Range(1, 1 << 15));
  app.add_option("--stop", options.stops, "Ids that end a sequence")->delimiter(',');
  app.add_option("--temperature", options.sampling.temperature, "0 is greedy")
      ->check(CLI::Range(0.0, 1e6));
  app.add_option("--top-k", options.sampling.top_k, "0 keeps all")->check(CLI::Range(0, 1 << 30));
  app.add_option("--top-p", options.sampling.top_p)->check(CLI::Range(0.0, 1.0));
  app.add_option("--seed", options.sampling.seed, "The first prompt's; the others count on");
  auto* logits =
      app.add_option("--logits", options.logits_file,
                     "A file for f32 rows: each prompt's but its last token's, then each step's");
  app.add_flag("--batch-invariant", options.batch_invariant,
               "The same bits whatever the chunks and the other prompts are");
  auto* draft =
      app.add_option("--draft", options.draft,
                     "A smaller model's folder, for speculation. Implies --batch-invariant")
          ->excludes(logits);
  app.add_option("--draft-tokens", options.draft_tokens, "Drafted in each step")
      ->check(CLI::Range(1, 255))
      ->needs(draft);
  CLI11_PARSE(app, argc, argv);
  run(options);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
