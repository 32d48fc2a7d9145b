// timer MODEL DEVICE [BATCH CONTEXT]...
//
// Prints a line for each batch with llama.cpp's median decode step in µs: first with the logits
// copied to the host and no token chosen, then with greedy sampling on the device.
//
// peers_llama_cpp.py builds it. It is no .cpp, since those must build without llama.cpp.

#include <llama.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <span>
#include <vector>

namespace {

/// The first few capture a CUDA graph, which the median leaves out.
constexpr int kSteps = 24;

void require(bool condition, const char* expected) {
  if (condition) return;
  std::fprintf(stderr, "llama-cpp: expected %s\n", expected);
  std::exit(1);
}

class Sequences {
 public:
  Sequences(llama_model* model, int count, int context)
      : count_(count), vocabulary_(llama_vocab_n_tokens(llama_model_get_vocab(model))) {
    llama_context_params options = llama_context_default_params();
    options.n_ctx = count * context;
    options.n_seq_max = count;
    // The CPU only looks up embeddings, and more threads would be started anew for each step.
    options.n_threads = options.n_threads_batch = 1;
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    options.swa_full = false;  // As in llama.cpp's own tools.
    context_ = llama_init_from_model(model, options);
    require(context_ != nullptr, "a context to be made");
    batch_ = llama_batch_ext_init(context_);
  }

  Sequences(const Sequences&) = delete;
  Sequences& operator=(const Sequences&) = delete;

  ~Sequences() {
    llama_batch_ext_free(batch_);
    llama_free(context_);
    for (llama_sampler* sampler : samplers_) llama_sampler_free(sampler);
  }

  void prefill(int length) {
    const int chunk = static_cast<int>(llama_n_batch(context_));
    for (int sequence = 0; sequence < count_; ++sequence) {
      for (int position = 0; position < length; ++position) {
        const bool is_last = position + 1 == length;
        add(sequence, position, is_last);
        if (is_last || (position + 1) % chunk == 0) decode();
      }
    }
    length_ = length;
  }

  double median_step_us() {
    std::vector<double> times(kSteps);
    for (double& time : times) {
      for (int sequence = 0; sequence < count_; ++sequence) add(sequence, length_, true);
      ++length_;
      const auto start = std::chrono::steady_clock::now();
      decode();
      const auto end = std::chrono::steady_clock::now();
      time = std::chrono::duration<double, std::micro>(end - start).count();
    }
    std::ranges::sort(times);
    check();
    return times[kSteps / 2];
  }

  void sample_on_device() {
    for (int sequence = 0; sequence < count_; ++sequence) {
      samplers_.push_back(llama_sampler_chain_init(llama_sampler_chain_default_params()));
      llama_sampler_chain_add(samplers_.back(), llama_sampler_init_greedy());
      require(llama_set_sampler(context_, sequence, samplers_.back()), "a sampler on the device");
    }
  }

 private:
  void add(int sequence, llama_pos position, bool has_output) {
    const int index = llama_batch_ext_add_token(batch_, sequence, random_() % vocabulary_);
    require(index >= 0 && llama_batch_ext_set_pos(batch_, index, &position) &&
                llama_batch_ext_set_output_logits(batch_, index, has_output),
            "room for a token");
  }

  void decode() {
    require(llama_process(context_, LLAMA_PROCESS_TYPE_DECODE, batch_) == 0, "a step to run");
    llama_synchronize(context_);
    llama_batch_ext_clear(batch_);
  }

  void check() const {
    for (int index = 0; index < count_; ++index) {
      if (!samplers_.empty()) {
        require(llama_get_sampled_token_ith(context_, index) != LLAMA_TOKEN_NULL, "a token");
        continue;
      }
      const std::span logits(llama_get_logits_ith(context_, index), vocabulary_);
      require(std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); }) &&
                  std::ranges::min(logits) < std::ranges::max(logits),
              "finite logits that differ");
    }
  }

  int count_;
  int vocabulary_;
  int length_ = 0;
  llama_context* context_ = nullptr;
  llama_batch_ext* batch_ = nullptr;
  std::vector<llama_sampler*> samplers_;
  std::minstd_rand random_;
};

void log_problems(ggml_log_level level, const char* text, void* /*unused*/) {
  if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
}

}  // namespace

int main(int count, char** arguments) {
  require(count >= 3 && count % 2 == 1, "MODEL DEVICE [BATCH CONTEXT]...");
  llama_log_set(log_problems, nullptr);
  ggml_backend_load_all_from_path(BACKENDS);
  llama_backend_init();

  // Left to choose, llama.cpp would fall back to the CPU in silence.
  ggml_backend_dev_t devices[] = {ggml_backend_dev_by_name(arguments[2]), nullptr};
  require(devices[0] != nullptr, "a backend that has the device");
  llama_model_params options = llama_model_default_params();
  options.devices = devices;
  options.n_gpu_layers = -1;
  llama_model* model = llama_model_load_from_file(arguments[1], options);
  require(model != nullptr, "the model to load");

  for (int index = 3; index < count; index += 2) {
    const int context = std::atoi(arguments[index + 1]);
    require(context > 2 * kSteps, "a context with room for the timed steps");
    Sequences sequences(model, std::atoi(arguments[index]), context);
    // The steps end at the context: llama.cpp pads its keys to 256, so one more would cost it 256.
    sequences.prefill(context - 2 * kSteps);
    const double copying = sequences.median_step_us();
    sequences.sample_on_device();
    std::printf("%.1f %.1f\n", copying, sequences.median_step_us());
  }
  llama_model_free(model);
}
