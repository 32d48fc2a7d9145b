// Reading prompts, in chunks.

#include "decoder.hpp"

namespace decoder {

using sluice::TensorView;

void Decoder::prefill(const std::vector<Tokens>& prompts, const LogitsVisitor& visit) {
  check_prompts(prompts);
  const TensorView last_rows = scratch("last rows", weights_.dtype, limits_.batch, config_.hidden);
  read_prompts(prompts, [&](int64_t rows, const std::vector<Piece>& pieces) {
    TensorView all_logits;
    if (visit) {
      all_logits = scratch("logits", sluice::DType::F32, rows, sample_.spec().vocabulary);
      run_head(all_logits);
    }
    for (const auto [sequence, begin, end, is_last] : pieces) {
      if (is_last)
        stream_.copy(last_rows.slice(0, sequence, sequence + 1), hidden_.slice(0, end - 1, end));
      if (visit) visit(all_logits.slice(0, begin, is_last ? end - 1 : end));
    }
  });
  project(weights_.head, weights_.final_norm, last_rows, logits());
  sample_.execute(stream_, sampling_);
}

void Decoder::resume(std::vector<Tokens> sequences) {
  check_prompts(sequences);
  Tokens latest;
  for (Tokens& sequence : sequences) {
    latest.insert(latest.end(), limits_.step, sequence.back());
    sequence.pop_back();
  }
  read_prompts(sequences, {});
  stream_.copy_blocking(tokens(), sluice::host_view(latest));
}

void Decoder::read_prompts(const std::vector<Tokens>& prompts, const ChunkVisitor& visit) {
  // All prompts end to end, cut into chunks wherever those fall.
  Tokens all;
  Tokens starts{0};
  for (const Tokens& prompt : prompts) {
    all.insert(all.end(), prompt.begin(), prompt.end());
    starts.push_back(static_cast<int>(all.size()));
  }
  stream_.fill(lengths_, 0);
  for (const LayerState& state : states_) {
    if (!state.recurrent.is_set()) continue;
    stream_.fill(state.recurrent, 0);
    stream_.fill(state.convolution, 0);
  }
  for (int first = 0; first < std::ssize(all); first += limits_.chunk) {
    const int rows = static_cast<int>(std::min(limits_.chunk, std::ssize(all) - first));
    Tokens own = starts;
    for (int& start : own) start = std::clamp(start - first, 0, rows);
    stream_.copy_blocking(top(tokens_, rows), sluice::host_view(all).slice(0, first, first + rows));
    stream_.copy_blocking(starts_, sluice::host_view(own));
    run_layers(rows, rows);

    std::vector<Piece> pieces;
    for (int64_t i = 0; i < limits_.batch; ++i) {
      if (own[i] < own[i + 1])
        pieces.push_back({i, own[i], own[i + 1], starts[i + 1] <= first + rows});
    }
    if (visit) visit(rows, pieces);
  }
  stream_.copy(starts_, step_starts_);
}

void Decoder::check_prompts(const std::vector<Tokens>& prompts) const {
  const auto require = [](const char* what, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return;
    throw std::runtime_error(std::string("prompts: expected ") + what + " from " +
                             std::to_string(least) + " to " + std::to_string(most) + ", got " +
                             std::to_string(value));
  };
  require("a count", std::ssize(prompts), limits_.batch, limits_.batch);
  for (const Tokens& prompt : prompts) {
    require("lengths", std::ssize(prompt), 1, limits_.context);
    for (const int token : prompt) require("token ids", token, 0, weights_.embedding.n() - 1);
  }
}

}  // namespace decoder
