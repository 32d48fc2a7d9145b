#include "ops/attention/reference.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <mutex>
#include <vector>

#include "formats/host_matrix.hpp"
#include "ops/attention/batch.hpp"
#include "ops/attention/latent_cache.hpp"

namespace sluice::attention {
namespace {

using device::attention::Batch;
using device::attention::KeyRange;
using device::attention::Sequence;
using Values = std::vector<double>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

void* element(const TensorView& view, const Dims& index) {
  int64_t offset = 0;
  for (int axis = 0; axis < index.rank(); ++axis) offset += index[axis] * view.strides[axis];
  return static_cast<std::byte*>(view.data) + byte_size(view.dtype, offset);
}

/// One head of one query, with the most that a kernel may differ from it.
struct ExactRow {
  int64_t token;
  int64_t head;
  Values output{};
  Values bounds{};
  double lse = 0;
  double lse_bound = 0;
};

/// The keys and values that one head of a sequence can see.
struct HeadCache {
  KeyRange live;
  Values keys{};
  Values values{};
  /// Relative. The kernels round a block's scale, and then its product with each code, to bf16.
  double stored_error = 0;
};

class Problem {
 public:
  Problem(const CoreSpec& spec, const AttentionOperands& operands, device::FaultRecord* status)
      : spec_(spec), operands_(operands), batch_(batch_of(spec, operands)), status_(status) {}

  /// `visit` is called from several threads.
  void for_each_row(const std::function<void(const ExactRow&)>& visit) const {
    const int64_t group = spec_.query_heads / spec_.kv_heads;
    for (int index = 0; index < batch_.size; ++index) {
      const Sequence sequence = batch_.sequence(index);
      if (sequence.faulty) report(status_, device::Fault::SequenceLength);
      for (int64_t kv_head = 0; sequence.tokens > 0 && kv_head < spec_.kv_heads; ++kv_head) {
        const HeadCache cache = gather(sequence, kv_head);
        parallel_rows(
            sequence.tokens * group, std::ssize(cache.keys) + 1, [&](int64_t begin, int64_t end) {
              for (int64_t row = begin; row < end; ++row) {
                const int token = static_cast<int>(row / group);
                visit(attend(sequence, token, keys_seen(index, sequence, token, cache.live), cache,
                             kv_head * group + row % group));
              }
            });
      }
    }
  }

 private:
  [[nodiscard]] KeyRange visible(int first, int last, int keys) const {
    return within_chunk(batch_.visible(first, last, keys), first, static_cast<int>(spec_.chunk));
  }

  [[nodiscard]] uint32_t table_entry(int64_t row, int64_t column) const {
    return *static_cast<const uint32_t*>(element(operands_.page_table, {row, column}));
  }

  /// The page and the place in it of each key that a sequence can see.
  [[nodiscard]] std::vector<std::pair<int64_t, int64_t>> places_of(const Sequence& sequence,
                                                                   KeyRange live) const {
    const int64_t page_size = operands_.key.rank() == 4 ? operands_.key.shape[1] : 1;
    std::vector<std::pair<int64_t, int64_t>> places;
    for (int64_t key = live.begin; key < live.end; ++key) {
      if (spec_.listed) {
        const uint32_t slot = table_entry(sequence.first_token, key);
        if (slot != UINT32_MAX) places.emplace_back(slot / page_size, slot % page_size);
      } else if (spec_.page_size > 0) {
        places.emplace_back(table_entry(sequence.origin, key / page_size), key % page_size);
      } else {
        places.emplace_back(sequence.origin + key, 0);
      }
    }
    return places;
  }

  [[nodiscard]] HeadCache gather(const Sequence& sequence, int64_t head) const {
    KeyRange live = visible(sequence.keys - sequence.tokens, sequence.keys - 1, sequence.keys);
    const auto places = places_of(sequence, live);
    live.end = live.begin + static_cast<int>(places.size());
    const size_t dim = spec_.head_dim;
    const size_t width = value_dim(spec_);
    HeadCache cache{live, Values(places.size() * dim), Values(places.size() * width)};
    const TensorView& keys = operands_.key;
    for (size_t at = 0; at < places.size(); ++at) {
      const auto [page, place] = places[at];
      if (page >= keys.shape[0]) {
        report(status_, device::Fault::PageId);
        continue;
      }
      const Dims index = keys.rank() == 4 ? Dims{page, place, head} : Dims{page, head};
      const std::span key(&cache.keys[at * dim], dim), value(&cache.values[at * width], width);
      if (spec_.latent) {
        if (!decode_latent(keys.dtype, element(keys, index), key)) cache.stored_error = 0x1p-7;
        std::ranges::copy(key.first(width), value.begin());
      } else {
        decode(keys.dtype, element(keys, index), key);
        decode(operands_.value.dtype, element(operands_.value, index), value);
      }
    }
    return cache;
  }

  /// The query and its ancestors, as keys, the oldest first. A query of no tree has only itself.
  [[nodiscard]] std::vector<int> lineage(int index, const Sequence& sequence, int token) const {
    const int root = sequence.keys - sequence.tokens;
    const TensorView& parents = operands_.draft_parents;
    if (!spec_.tree || sequence.tokens > parents.shape[1] + 1) return {root + token};
    std::vector<int> keys{root + token};
    while (token > 0) {
      const int parent = *static_cast<const int*>(element(parents, {index, token - 1}));
      const bool is_earlier = parent >= -1 && parent < token - 1;
      if (!is_earlier) report(status_, device::Fault::RowIndex);
      token = is_earlier ? parent + 1 : 0;
      keys.push_back(root + token);
    }
    std::ranges::reverse(keys);
    return keys;
  }

  /// They count from the first that is live.
  [[nodiscard]] std::vector<int> keys_seen(int index, const Sequence& sequence, int token,
                                           KeyRange live) const {
    const std::vector<int> line = lineage(index, sequence, token);
    const int position = line.front() + static_cast<int>(line.size()) - 1;
    const KeyRange seen = spec_.listed ? live : visible(position, position, sequence.keys);
    std::vector<int> keys;
    for (int at = seen.begin; at < seen.end; ++at) {
      const bool is_in_line = at >= line.front() && at <= position;
      keys.push_back((is_in_line ? line[at - line.front()] : at) - live.begin);
    }
    return keys;
  }

  [[nodiscard]] ExactRow attend(const Sequence& sequence, int token, const std::vector<int>& keys,
                                const HeadCache& cache, int64_t head) const {
    const int64_t dim = spec_.head_dim;
    const int64_t width = value_dim(spec_);
    const int64_t count = std::ssize(keys);
    ExactRow row{sequence.first_token + token, head, Values(width), Values(width)};
    Values query(dim);
    decode(operands_.query.dtype, element(operands_.query, {row.token, head}), query);

    const TensorView& sinks = operands_.sinks;
    const double sink =
        sinks.is_set() ? read_float(sinks.dtype, element(sinks, {head})) : -kInfinity;
    const double scale = logit_scale(spec_, operands_);
    const double cap = spec_.soft_cap;
    // FP8 tensor cores align a subnormal operand as if it were the smallest normal one.
    const bool is_fp8 = operands_.query.dtype == DType::E4M3;
    const auto nominal = [least = is_fp8 ? 0x1p-6 : 0](double value) {
      return value == 0 ? 0 : std::max(std::abs(value), least);
    };
    Values logits(count);
    double top = sink;
    double largest_terms = std::isfinite(sink) ? std::abs(sink) : 0;
    for (int64_t key = 0; key < count; ++key) {
      const double* stored = &cache.keys[keys[key] * dim];
      double sum = 0;
      double terms = 0;
      for (int64_t i = 0; i < dim; ++i) {
        sum += query[i] * stored[i];
        terms += nominal(query[i]) * nominal(stored[i]);
      }
      logits[key] = cap > 0 ? cap * std::tanh(scale * sum / cap) : scale * sum;
      top = logits[key] > top || std::isnan(logits[key]) ? logits[key] : top;
      largest_terms = std::max(largest_terms, scale * terms);
    }
    row.lse = top;
    if (top == -kInfinity) return gated(std::move(row));

    double total = std::exp(sink - top);
    for (double& logit : logits) total += logit = std::exp(logit - top);
    row.lse = top + std::log(total);
    row.lse_bound =
        0x1p-20 * (largest_terms + cap + 16) + 0x1p-28 * static_cast<double>(count) +
        (cache.stored_error + (is_fp8 ? 0x1.08p-13 * static_cast<double>(dim) : 0)) * largest_terms;
    if (!spec_.portable && !spec_.batch_invariant && sequence.tokens > 1)
      row.lse_bound += 0x1p-16 * std::min(largest_terms, cap);

    // Weights are rounded to 16 bits for the second GEMM. The smallest vanish in f16.
    const bool has_f16_weights =
        (spec_.latent ? spec_.dtype : operands_.value.dtype) != DType::BF16;
    // MLA's splits leave f16, under a scale that follows the largest of a row.
    const double relative = (has_f16_weights ? 0x1p-11 : 0x1p-8) + (spec_.latent ? 0x1p-11 : 0) +
                            (is_fp8 ? 0x1.5p-4 : 0) + 2 * row.lse_bound + cache.stored_error;
    const double absolute = is_fp8 ? 0x1p-17 : has_f16_weights ? 0x1p-25 : 0x1p-126;
    double largest_value = 0;
    for (int64_t key = 0; key < count; ++key) {
      const double* stored = &cache.values[keys[key] * width];
      const double weight = logits[key] / total * operands_.value_scale;
      const double error = weight * relative + absolute * operands_.value_scale;
      for (int64_t i = 0; i < width; ++i) {
        row.output[i] += weight * stored[i];
        row.bounds[i] += error * nominal(stored[i]);
        largest_value = std::max(largest_value, std::abs(stored[i]) * operands_.value_scale);
      }
    }
    row = gated(std::move(row));
    const bool is_f16 = spec_.dtype == DType::F16;
    for (int64_t i = 0; i < width; ++i) {
      if (spec_.latent) row.bounds[i] += 0x1p-39 * largest_value + 0x1p-126;
      row.bounds[i] += (is_f16 ? 0x1p-11 : 0x1p-8) * (std::abs(row.output[i]) + row.bounds[i]) +
                       (is_f16 ? 0x1p-25 : 0x1p-126);
    }
    return row;
  }

  [[nodiscard]] ExactRow gated(ExactRow row) const {
    if (spec_.gate == OutputGate::None) return row;
    const TensorView& gate = operands_.gate;
    Values arguments(spec_.gate_per_head ? 1 : row.output.size());
    decode(gate.dtype, element(gate, {row.token, row.head}), arguments);
    for (size_t i = 0; i < row.output.size(); ++i) {
      const double z = arguments[i % arguments.size()];
      const double factor = spec_.gate == OutputGate::Sigmoid
                                ? 1 / (1 + std::exp(-z))
                                : std::max(z, 0.0) + std::log1p(std::exp(-std::abs(z)));
      row.bounds[i] = factor * row.bounds[i] +
                      (0x1p-15 * factor + 0x1p-125) * (std::abs(row.output[i]) + row.bounds[i]);
      row.output[i] *= factor;
    }
    return row;
  }

  const CoreSpec spec_;
  const AttentionOperands& operands_;
  Batch batch_;
  device::FaultRecord* status_;
};

double share_of_bound(double given, double exact, double bound) {
  if (given == exact || (std::isnan(given) && std::isnan(exact))) return 0;
  const double share = std::abs(given - exact) / bound;
  return std::isnan(share) ? kInfinity : share;
}

}  // namespace

void reference(const CoreSpec& spec, const AttentionOperands& operands,
               device::FaultRecord* status) {
  Problem(spec, operands, status).for_each_row([&](const ExactRow& row) {
    encode(operands.output.dtype, row.output, element(operands.output, {row.token, row.head}));
    if (!operands.lse.is_set()) return;
    encode(DType::F32, {&row.lse, 1}, element(operands.lse, {row.token, row.head}));
  });
}

Deviation deviation(const CoreSpec& spec, const AttentionOperands& operands) {
  device::FaultRecord ignored{};
  Deviation worst;
  std::mutex mutex;
  Problem(spec, operands, &ignored).for_each_row([&](const ExactRow& row) {
    Values given(value_dim(spec));
    decode(spec.dtype, element(operands.output, {row.token, row.head}), given);
    double share = 0;
    if (operands.lse.is_set()) {
      share = share_of_bound(read_float(DType::F32, element(operands.lse, {row.token, row.head})),
                             row.lse, row.lse_bound);
    }
    for (size_t i = 0; i < given.size(); ++i) {
      share = std::max(share, share_of_bound(given[i], row.output[i], row.bounds[i]));
    }
    const std::scoped_lock lock(mutex);
    if (share > worst.worst_share_of_bound) worst = {share, row.token, row.head};
  });
  return worst;
}

}  // namespace sluice::attention
