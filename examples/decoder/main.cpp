// Continues prompts of token ids, one a line on stdin. Each line on stdout has the next token
// of each prompt, or -1 for one that has stopped. chat.py does the same for text.

#include <CLI/CLI.hpp>
#include <chrono>
#include <fstream>
#include <iostream>
#include <mutex>
#include <sstream>
#include <thread>

#include "shares.hpp"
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
  std::optional<int> ranks;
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
/// of `results`. Returns a line on their rate.
std::string generate(const sluice::Stream& stream, const sluice::TensorView& results,
                     decoder::Transcript& transcript, int64_t most_steps,
                     const std::function<void()>& launch_step) {
  if (transcript.is_complete()) return "";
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
    if (steps + 1 < most_steps) enqueue(steps + 1);
    transcript.add(mailboxes[steps % 2].wait_for<int>());
  }
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  stream.synchronize();
  std::ostringstream rate;
  rate << "\n"
       << steps << " steps on " << stream.context().properties().name << ", "
       << steps / time.count() << " a second\n";
  return rate.str();
}

/// All that the ranks of a run have in common.
struct Job {
  Options options;
  sluice::Checkpoint checkpoint = sluice::Checkpoint::open(options.model);
  decoder::Config config = decoder::parse_config(checkpoint.config_text());
  std::vector<decoder::Tokens> prompts = read_prompts(std::cin);
  decoder::Limits limits{
      .batch = std::ssize(prompts),
      .context = std::ssize(std::ranges::max(prompts, {}, &decoder::Tokens::size)) + options.tokens,
      .chunk = options.chunk,
      .batch_invariant = options.batch_invariant};

  [[nodiscard]] sluice::Context context(int rank = 0) const {
    return options.device == "host" ? sluice::Context::host() : sluice::Context::cuda(rank);
  }
};

/// Every rank draws the same tokens, and the first one prints them.
void run_rank(const Job& job, const std::optional<sluice::Communicator>& ranks) {
  const Options& options = job.options;
  const sluice::Shard shard =
      ranks ? sluice::Shard{ranks->rank(), ranks->ranks()} : sluice::Shard{};
  const bool prints = shard.rank == 0;
  const sluice::Stream stream = job.context(shard.rank).create_stream();
  std::ostream nowhere(nullptr);
  decoder::Transcript transcript(prints ? std::cout : nowhere, job.limits.batch, options.tokens,
                                 options.stops);
  const auto visit_logits = logits_writer(stream, prints ? options.logits_file : "");
  decoder::Config own = decoder::config_of_one_rank(job.config, shard.ranks);
  decoder::Decoder model(stream, std::move(own),
                         decoder::load_weights(stream, job.checkpoint, job.config, shard),
                         job.limits, ranks);
  model.set_sampling(options.sampling);
  model.prefill(job.prompts, visit_logits);
  std::vector<int> first_tokens(job.limits.batch);
  stream.copy_blocking(sluice::host_view(first_tokens), model.tokens());
  transcript.add(first_tokens);
  if (visit_logits) visit_logits(model.logits());

  const sluice::Graph step = stream.capture([&] { model.step(); });
  std::ostream& log = prints ? std::cerr : nowhere;
  log << generate(stream, model.tokens(), transcript, options.tokens - 1, [&] {
    step.launch(stream);
    if (visit_logits) visit_logits(model.logits());
  });
}

/// On a thread for each.
void run_ranks(const Job& job, int ranks) {
  if (job.options.device != "host" && ranks > sluice::device_count()) {
    throw std::runtime_error("--ranks: expected at most the " +
                             std::to_string(sluice::device_count()) + " GPUs here, got " +
                             std::to_string(ranks));
  }
  const sluice::CommunicatorId id = sluice::Communicator::create_id(job.context());
  std::mutex failure;
  const auto run = [&](int rank) {
    std::optional<sluice::Communicator> own;  // It outlives an error, which is then the first.
    try {
      own = sluice::Communicator::connect_blocking(job.context(rank), {id, rank, ranks});
      run_rank(job, own);
    } catch (const std::exception& error) {
      // The others may wait for this rank for ever, so the process ends here.
      failure.lock();
      std::cerr << error.what() << '\n';
      std::_Exit(1);
    }
  };
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) threads[rank] = std::jthread(run, rank);
}

void run_with_draft(const Job& job) {
  const Options& options = job.options;
  const sluice::Stream stream = job.context().create_stream();
  decoder::Transcript transcript(std::cout, job.limits.batch, options.tokens, options.stops);
  decoder::Speculator model(stream, job.checkpoint, sluice::Checkpoint::open(options.draft),
                            job.limits, options.draft_tokens);
  model.set_sampling(options.sampling);
  model.prefill(job.prompts);
  const sluice::Graph step = stream.capture([&] { model.step(); });
  std::cerr << generate(stream, model.tokens(), transcript, options.tokens, [&] {
    for (int64_t row = 0; row < job.limits.batch; ++row)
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
  auto* invariant = app.add_flag("--batch-invariant", options.batch_invariant,
                                 "The same bits whatever the chunks and the other prompts are");
  auto* draft =
      app.add_option("--draft", options.draft,
                     "A smaller model's folder, for speculation. Implies --batch-invariant")
          ->excludes(logits);
  app.add_option("--draft-tokens", options.draft_tokens, "Drafted in each step")
      ->check(CLI::Range(1, 255))
      ->needs(draft);
  app.add_option("--ranks", options.ranks, "Tensor parallelism over so many GPUs, or host threads")
      ->check(CLI::Range(1, 64))
      ->excludes(invariant, draft);
  CLI11_PARSE(app, argc, argv);
  const Job job{options};
  if (options.ranks) {
    run_ranks(job, *options.ranks);
  } else if (options.draft.empty()) {
    run_rank(job, {});
  } else {
    run_with_draft(job);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
