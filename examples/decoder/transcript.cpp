#include "transcript.hpp"

#include <algorithm>
#include <ostream>

namespace decoder {

void Transcript::add(std::span<const int> results) {
  const size_t width = results.size() / sequences_.size();
  for (size_t row = 0; row < sequences_.size(); ++row) {
    Sequence& sequence = sequences_[row];
    if (sequence.has_ended) continue;
    ++rows_;
    for (const int token : results.subspan(row * width, width)) {
      if (token < 0) break;
      ++offered_;
      if (sequence.has_ended) continue;
      sequence.unprinted.push_back(token);
      sequence.has_ended =
          ++sequence.length == most_tokens_ || std::ranges::count(stops_, token) > 0;
    }
  }
  while (has_line()) {
    for (Sequence& sequence : sequences_) {
      std::deque<int>& tokens = sequence.unprinted;
      out_ << (&sequence == sequences_.data() ? "" : " ") << (tokens.empty() ? -1 : tokens.front());
      if (!tokens.empty()) tokens.pop_front();
    }
    out_ << std::endl;
  }
}

bool Transcript::is_complete() const {
  return std::ranges::all_of(sequences_, &Sequence::has_ended);
}

bool Transcript::has_line() const {
  const auto has_token = [](const Sequence& each) { return !each.unprinted.empty(); };
  const auto is_ready = [&](const Sequence& each) { return has_token(each) || each.has_ended; };
  return std::ranges::any_of(sequences_, has_token) && std::ranges::all_of(sequences_, is_ready);
}

}  // namespace decoder
