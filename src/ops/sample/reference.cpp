#include "ops/sample/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <vector>

#include "sluice/formats/numbers.hpp"

namespace sluice::sampling {
namespace {

using device::Draft;
using device::DrawArguments;
using device::TokenNoise;
using Numbers = std::vector<double>;

constexpr double kMasked = -std::numeric_limits<double>::infinity();

double rounded(double value) { return static_cast<float>(value); }

void mask_nans(Numbers& logits) {
  std::ranges::replace_if(
      logits, [](double value) { return std::isnan(value); }, kMasked);
}

Numbers read_logits(const DrawArguments& arguments, DType type, int sequence, int row) {
  Numbers logits(arguments.plain.vocabulary);
  decode(type, arguments.logits.at<uint8_t>(sequence, row), logits);
  mask_nans(logits);
  return logits;
}

int first_largest(const Numbers& values) {
  return static_cast<int>(std::ranges::max_element(values) - values.begin());
}

/// The least logit that min-p, top-k and top-p keep.
double least_kept(Numbers logits, const device::SampleRule& rule, double min_p) {
  const double largest = std::ranges::max(logits);
  const auto weight = [&](double logit) {
    return std::exp((logit - largest) / rule.safe_temperature());
  };
  if (min_p > 0) {
    std::erase_if(logits, [&](double logit) { return weight(logit) < std::min(min_p, 1.0); });
  }
  if (rule.top_k > 0 && rule.top_k < std::ssize(logits)) {
    std::ranges::nth_element(logits, logits.begin() + rule.top_k - 1, std::greater());
    std::erase_if(logits, [least = logits[rule.top_k - 1]](double logit) { return logit < least; });
  }
  if (rule.top_p >= 1) return std::ranges::min(logits);

  std::ranges::sort(logits, std::greater());
  double total = 0;
  for (const double logit : logits) total += weight(logit);
  double mass = 0;
  for (const double logit : logits) {
    mass += weight(logit);
    if (mass >= rule.top_p * total) return logit;
  }
  return logits.back();
}

/// Of the logits from `least` up. Infinite ones share all the probability.
Numbers log_softmax(Numbers logits, double temperature = 1, double least = kMasked) {
  const double largest = std::ranges::max(logits);
  if (largest == kMasked) return logits;
  double mass = 0;
  for (double& logit : logits) {
    logit = logit < least ? kMasked : logit == largest ? 0 : (logit - largest) / temperature;
    mass += std::exp(logit);
  }
  for (double& logit : logits) logit -= std::log(mass);
  return logits;
}

int gumbel_max(const Numbers& logprobs, uint64_t seed) {
  const TokenNoise noise(seed);
  Numbers scores = logprobs;
  for (int token = 0; token < std::ssize(scores); ++token) {
    if (scores[token] == kMasked) continue;
    scores[token] -= std::log(-std::log1p(-(noise.bits(token) + 0.5) * 0x1p-32));
  }
  return first_largest(scores);
}

/// Tokens rank by their logits, which a high temperature does not blur.
void write_top(const DrawArguments& arguments, int sequence, int position, const Numbers& logits,
               const Numbers& logprobs, double least = kMasked) {
  if (arguments.top == 0) return;
  std::vector<int> order;
  for (int token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] > kMasked && logits[token] >= least) order.push_back(token);
  }
  const int64_t count = std::min<int64_t>(arguments.top, std::ssize(order));
  std::ranges::partial_sort(order, order.begin() + count, {},
                            [&](int token) { return std::pair(-logits[token], token); });
  for (int rank = 0; rank < arguments.top; ++rank) {
    arguments.top_tokens.set_index(rank < count ? order[rank] : -1, sequence, position, rank);
    arguments.top_logprobs.at<float>(sequence, position)[rank] =
        static_cast<float>(rank < count ? logprobs[order[rank]] : kMasked);
  }
}

class Sequence {
 public:
  Sequence(const DrawArguments& arguments, DType type, int index)
      : arguments_(arguments),
        type_(type),
        index_(index),
        rule_(arguments.plain, index),
        options_(arguments, index) {
    if (rule_.has_nan() || options_.has_fault) fault(device::Fault::NoDistribution);
    find_counts();
    read_bias();
    for (int draft = 0; draft < arguments.drafts; ++draft) {
      drafts_.push_back(Draft::read(arguments, index, draft, rule_.is_greedy()));
    }
  }

  void run() {
    int accepted = 0;
    for (int parent = device::kRoot; (parent = draw_token(parent, accepted)) >= 0; ++accepted) {
      arguments_.path.set_index(parent, index_, accepted);
    }
    arguments_.rejected.set_index(arguments_.drafts - accepted, index_);
    for (int position = accepted + 1; position <= arguments_.drafts; ++position) {
      arguments_.tokens.set_index(-1, index_, position);
      arguments_.path.set_index(-1, index_, position - 1);
      if (arguments_.logprobs) *arguments_.logprobs.at<float>(index_, position) = 0;
      write_top(arguments_, index_, position, {}, {});
    }
    if (rule_.has_seed) arguments_.plain.seeds[index_] = rule_.seed;
  }

 private:
  struct Verdict {
    int draft;
    int token;
  };

  void fault(device::Fault fault) const { report(arguments_.plain.status, fault); }

  void find_counts() {
    if (!arguments_.token_counts) return;
    const int slot = arguments_.count_slots ? arguments_.count_slots.index(index_) : index_;
    if (slot == -1) return;
    if (slot < 0 || slot >= arguments_.slots) return fault(device::Fault::StateSlot);
    for (int other = 0; arguments_.count_slots && other < arguments_.sequences; ++other) {
      if (other != index_ && arguments_.count_slots.index(other) == slot) {
        return fault(device::Fault::SlotConflict);
      }
    }
    counts_ = arguments_.token_counts.at<int>(slot);
  }

  void read_bias() {
    for (int entry = 0; entry < arguments_.biases; ++entry) {
      const int token = arguments_.bias_tokens.index(index_, entry);
      const float value = *arguments_.bias_values.at<float>(index_, entry);
      if (token == -1) continue;
      if (token < 0 || token >= arguments_.plain.vocabulary) {
        fault(device::Fault::RowIndex);
      } else if (std::isnan(value)) {
        fault(device::Fault::NoDistribution);
      } else {
        bias_[token] += value;
      }
    }
  }

  [[nodiscard]] Numbers edited(Numbers logits, int row) const {
    for (const auto& [token, value] : bias_) logits[token] = rounded(logits[token] + value);
    for (int token = 0; token < std::ssize(logits); ++token) {
      double& logit = logits[token];
      const int count = counts_ != nullptr ? counts_[token] : 0;
      if (count != 0) {
        logit = rounded(logit > 0 ? logit / options_.repetition : logit * options_.repetition);
      }
      if (count > 0) {
        logit = rounded(rounded(logit - options_.frequency * rounded(count)) - options_.presence);
      }
      if (arguments_.token_mask &&
          (arguments_.token_mask.at<uint32_t>(index_, row)[token / 32] >> token % 32 & 1) == 0) {
        logit = kMasked;
      }
    }
    mask_nans(logits);
    return logits;
  }

  /// Tries the children of `parent` in turn, each against what the ones before left of the target.
  [[nodiscard]] Verdict judge(int parent, Numbers logprobs) const {
    const TokenNoise uniform(rule_.seed ^ device::kAcceptanceSalt);
    for (int child = 0; child < std::ssize(drafts_); ++child) {
      const Draft& draft = drafts_[child];
      if (draft.parent != parent) continue;
      if (uniform.bits(child) * 0x1p-32 * draft.probability < std::exp(logprobs[draft.token])) {
        return {child, draft.token};
      }
      const auto* drafted = arguments_.draft_probabilities.at<float>(index_, child);
      Numbers residual(logprobs.size());
      for (size_t token = 0; token < residual.size(); ++token) {
        const double left = std::exp(logprobs[token]) - std::fmax(drafted[token], 0);
        residual[token] = left > 0 ? std::log(left) : kMasked;
      }
      if (std::ranges::max(residual) == kMasked) break;
      logprobs = log_softmax(residual);
    }
    return {-1, gumbel_max(logprobs, rule_.seed ^ device::kResidualSalt)};
  }

  [[nodiscard]] Verdict match(int parent, int token) const {
    const auto found = std::ranges::find_if(drafts_, [&](const Draft& draft) {
      return draft.parent == parent && draft.token == token;
    });
    return {found != drafts_.end() ? static_cast<int>(found - drafts_.begin()) : -1, token};
  }

  /// Gives the draft that it accepts, or -1.
  int draw_token(int parent, int position) {
    const Numbers raw = read_logits(arguments_, type_, index_, parent + 1);
    const Numbers logits = edited(raw, parent + 1);
    const int likeliest = first_largest(logits);
    const bool is_greedy = rule_.is_greedy() || !std::isfinite(logits[likeliest]);
    const double least = is_greedy ? kMasked : least_kept(logits, rule_, options_.min_p);
    const Numbers target = log_softmax(logits, is_greedy ? 1 : rule_.safe_temperature(), least);

    Verdict verdict = is_greedy ? match(parent, likeliest)
                      : arguments_.draft_probabilities
                          ? judge(parent, target)
                          : match(parent, gumbel_max(target, rule_.seed));
    rule_.seed = TokenNoise::next_seed(rule_.seed);
    const int token = verdict.token;
    if (logits[likeliest] == kMasked) {
      fault(device::Fault::NoDistribution);
      verdict.draft = -1;
    } else if (counts_ != nullptr) {
      counts_[token] = std::clamp(counts_[token], 0, INT32_MAX - 1) + 1;
    }
    arguments_.tokens.set_index(token, index_, position);
    arguments_.last_tokens.set_index(token, index_);

    for (int each = 0; arguments_.probabilities && each < std::ssize(target); ++each) {
      arguments_.probabilities.at<float>(index_)[each] =
          is_greedy ? static_cast<float>(each == token)
                    : static_cast<float>(std::exp(target[each]));
    }
    if (arguments_.processed_logprobs) {
      write_logprobs(position, token, logits, target, least);
    } else if (arguments_.logprobs || arguments_.top > 0) {
      write_logprobs(position, token, raw, log_softmax(raw), kMasked);
    }
    return verdict.draft;
  }

  void write_logprobs(int position, int token, const Numbers& logits, const Numbers& logprobs,
                      double least) const {
    if (arguments_.logprobs) {
      *arguments_.logprobs.at<float>(index_, position) = static_cast<float>(logprobs[token]);
    }
    write_top(arguments_, index_, position, logits, logprobs, least);
  }

  const DrawArguments& arguments_;
  DType type_;
  int index_;
  device::SampleRule rule_;
  device::RowOptions options_;
  int* counts_ = nullptr;
  std::map<int, float> bias_;
  std::vector<Draft> drafts_;
};

}  // namespace

void draw_reference(const DrawArguments& arguments, DType logits) {
  for (int index = 0; index < arguments.sequences; ++index)
    Sequence(arguments, logits, index).run();
}

void score_reference(const DrawArguments& arguments, DType logits) {
  for (int row = 0; row < arguments.sequences; ++row) {
    const Numbers values = read_logits(arguments, logits, row, 0);
    const Numbers logprobs = log_softmax(values);
    write_top(arguments, row, 0, values, logprobs);
    const int token = arguments.tokens.index(row);
    double logprob = 0;
    if (token >= 0 && token < std::ssize(values)) {
      logprob = logprobs[token];
      if (std::ranges::max(values) == kMasked) {
        report(arguments.plain.status, device::Fault::NoDistribution);
      }
    } else if (token != -1) {
      logprob = kMasked;
      report(arguments.plain.status, device::Fault::RowIndex);
    }
    *arguments.logprobs.at<float>(row) = static_cast<float>(logprob);
  }
}

}  // namespace sluice::sampling
