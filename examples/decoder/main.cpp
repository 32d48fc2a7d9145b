// Continues prompts of token ids, one a line on stdin. Each line on stdout is a step, with a token
// for each prompt, or -1 for one that has stopped. chat.py does the same for text.

#include <CLI/CLI.hpp>
#include <chrono>
#include <fstream>
#include <iostream>
#include <sstream>

#include "decoder.hpp"

namespace {

struct Options {
  std::string model;
  std::string device = sluice::device_count() > 0 ? "cuda" : "host";
  int64_t tokens = 256;
  int64_t chunk = 512;
  std::vector<int> stops;
  decoder::Sampling sampling;
  std::string logits_file;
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

/// Returns the steps that it printed.
int64_t generate(const sluice::Stream& stream, decoder::Decoder& model, const Options& options,
                 const decoder::LogitsVisitor& visit_logits) {
  const sluice::Graph step = stream.capture([&] { model.step(); });
  // The next step is enqueued before this one's tokens are read, so the device never waits.
  const sluice::Dims batch = model.tokens().shape;
  const std::array mailboxes{stream.context().allocate_pinned(sluice::DType::I32, batch),
                             stream.context().allocate_pinned(sluice::DType::I32, batch)};
  const auto enqueue = [&](int64_t index) {
    step.launch(stream);
    stream.copy(mailboxes[index % 2], model.tokens());
    if (visit_logits) visit_logits(model.logits());
  };

  std::vector<bool> stopped(batch[0]);
  int64_t index = 0;
  for (enqueue(0); index < options.tokens && std::ranges::count(stopped, false) > 0; ++index) {
    if (index + 1 < options.tokens) enqueue(index + 1);
    const std::span<int> tokens = mailboxes[index % 2].wait_for<int>();
    for (size_t row = 0; row < tokens.size(); ++row) {
      std::cout << (row > 0 ? " " : "") << (stopped[row] ? -1 : tokens[row]);
      if (std::ranges::count(options.stops, tokens[row]) > 0) stopped[row] = true;
    }
    std::cout << std::endl;
  }
  return index;
}

void run(const Options& options) {
  const auto checkpoint = sluice::Checkpoint::open(options.model);
  const decoder::Config config = decoder::parse_config(checkpoint.config_text());
  const std::vector<decoder::Tokens> prompts = read_prompts(std::cin);
  const auto context = options.device == "host" ? sluice::Context::host() : sluice::Context::cuda();
  const sluice::Stream stream = context.create_stream();
  const auto visit_logits = logits_writer(stream, options.logits_file);

  const int64_t longest = std::ssize(std::ranges::max(prompts, {}, &decoder::Tokens::size));
  decoder::Decoder model(
      stream, config, decoder::load_weights(stream, checkpoint, config),
      {.batch = std::ssize(prompts), .context = longest + options.tokens, .chunk = options.chunk});
  model.set_sampling(options.sampling);
  model.prefill(prompts, visit_logits);

  const auto start = std::chrono::steady_clock::now();
  const int64_t steps = generate(stream, model, options, visit_logits);
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  stream.synchronize();
  std::cerr << "\n"
            << steps << " steps on " << context.properties().name << ", " << steps / time.count()
            << " a second\n";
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
  app.add_option("--logits", options.logits_file,
                 "A file for f32 rows: each prompt's but its last token's, then each step's");
  CLI11_PARSE(app, argc, argv);
  run(options);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
