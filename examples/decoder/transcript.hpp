#pragma once

#include <cstdint>
#include <deque>
#include <iosfwd>
#include <span>
#include <vector>

namespace decoder {

/// Prints a batch's new tokens, with a column for each sequence and -1 for one that has ended. A
/// line waits until all sequences have reached it.
class Transcript {
 public:
  Transcript(std::ostream& out, int64_t batch, int64_t most_tokens, std::vector<int> stops)
      : out_(out), most_tokens_(most_tokens), stops_(std::move(stops)), sequences_(batch) {}

  /// A step's results: a row for each sequence, with its new tokens and then -1. Those after a stop
  /// or past the limit are dropped.
  void add(std::span<const int> results);

  [[nodiscard]] bool has_ended(int64_t row) const { return sequences_[row].has_ended; }
  [[nodiscard]] bool is_complete() const;
  /// The mean of what a step gave to a sequence that had not ended.
  [[nodiscard]] double tokens_per_step() const { return offered_ / rows_; }

 private:
  struct Sequence {
    std::deque<int> unprinted;
    int64_t length = 0;
    bool has_ended = false;
  };

  [[nodiscard]] bool has_line() const;

  std::ostream& out_;
  int64_t most_tokens_;
  std::vector<int> stops_;
  std::vector<Sequence> sequences_;
  double offered_ = 0;
  double rows_ = 0;
};

}  // namespace decoder
