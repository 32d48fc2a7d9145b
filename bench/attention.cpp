#include "attention.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "core/sizes.hpp"
#include "cublas.hpp"
#include "data.hpp"
#include "ops/attention/batch.hpp"
#include "ops/attention/reference.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

using Heads = std::array<int64_t, 4>;
constexpr int64_t kPageSize = 16;
constexpr float kSoftCap = 50;

struct Batch {
  std::string name;
  std::vector<int32_t> lengths;
};

/// What each sequence asks.
struct Queries {
  int32_t count = 0;  ///< 0 for a prefill of all its keys.
  bool has_starts = false;
  bool promises_length = true;
};
constexpr Queries kDecode{1};
constexpr Queries kPrefill{0, true};

Batch uniform(int64_t sequences, int64_t keys) {
  return {concat(sequences, "x", keys % 1024 == 0 ? concat(keys / 1024, "k") : concat(keys)),
          std::vector<int32_t>(sequences, static_cast<int32_t>(keys))};
}

/// 32 sequences, of which the first has 32k keys and the nth an nth of that.
Batch skewed() {
  Batch batch{"skewed"};
  for (int rank = 1; rank <= 32; ++rank) batch.lengths.push_back(32768 / rank);
  return batch;
}

/// One batch, with enough copies of its keys and values to leave L2 cold.
class Case {
 public:
  Case(const Stream& stream, AttentionSpec spec, const std::vector<int32_t>& lengths, Queries asked)
      : stream_(stream), lengths_(lengths), asked_(asked) {
    require(std::accumulate(lengths.begin(), lengths.end(), int64_t{0}) <= 1 << 24,
            "batch: expected at most 2^24 keys in all");
    for (const int32_t keys : lengths) {
      const bool is_whole = asked.count == 0 || (asked.has_starts && keys == 0);
      query_starts_.push_back(query_starts_.back() + (is_whole ? keys : asked.count));
      key_starts_.push_back(key_starts_.back() + keys);
    }
    spec.max_tokens = query_starts_.back();
    spec.max_batch = std::ssize(lengths);
    spec.max_context = *std::ranges::max_element(lengths);
    plan_.emplace(stream, spec);
    const int64_t rows =
        spec.page_size > 0 ? deal_pages(spec) * spec.page_size : key_starts_.back();
    const DType cache = spec.cache.value_or(spec.dtype);
    const Dims shape{spec.max_tokens, spec.query_heads, spec.head_dim};
    const int copies = rotation_count(bytes());
    const int64_t value_dim = attention::value_dim(spec);
    const TensorView keys =
        random_activations(stream, cache, copies * rows, spec.kv_heads * spec.head_dim);
    const TensorView values =
        random_activations(stream, cache, copies * rows, spec.kv_heads * value_dim);
    const TensorView queries =
        random_activations(stream, spec.query.value_or(spec.dtype), copies, element_count(shape));

    AttentionOperands operands{
        .output = stream.allocate(spec.dtype, {spec.max_tokens, spec.query_heads, value_dim})};
    stream.fill_bytes(operands.output, 0xFF);
    if (cache == DType::E4M3) operands.key_scale = operands.value_scale = 1.F / 128;
    if (spec.query == DType::E4M3) operands.query_scale = 1.F / 128;
    if (asked.has_starts) operands.query_starts = to_device(stream, host_view(query_starts_));
    if (asked.promises_length)
      operands.max_query_length = asked.count > 0 ? asked.count : spec.max_context;
    if (spec.tree) {
      // Each draft has two children.
      const int drafts = asked.count - 1;
      for (int i = 0; i < spec.max_batch * drafts; ++i) parents_.push_back(i % drafts / 2 - 1);
      operands.draft_parents =
          to_device(stream, host_view(parents_).reshape({spec.max_batch, drafts}));
    }
    if (spec.page_size > 0) {
      operands.page_table = to_device(stream, host_view(table_).reshape({spec.max_batch, width_}));
      operands.key_lengths = to_device(stream, host_view(lengths_));
    } else {
      operands.key_starts = to_device(stream, host_view(key_starts_));
    }
    for (int copy = 0; copy < copies; ++copy) {
      const auto pool = [&](const TensorView& all, int64_t dim) {
        return all.slice(0, copy * rows, (copy + 1) * rows)
            .reshape(pool_shape(rows, spec.kv_heads, dim));
      };
      operands.query = queries.slice(0, copy, copy + 1).reshape(shape);
      operands.key = pool(keys, spec.head_dim);
      operands.value = pool(values, value_dim);
      copies_.push_back(operands);
    }
  }

  [[nodiscard]] const AttentionSpec& spec() const { return plan_->spec(); }

  /// Keys, values, queries and outputs.
  [[nodiscard]] int64_t bytes() const {
    const AttentionSpec& s = spec();
    return byte_size(s.cache.value_or(s.dtype), key_starts_.back() * s.kv_heads * both_dims()) +
           byte_size(s.dtype, s.max_tokens * s.query_heads * both_dims());
  }

  /// Of a causal prefill, by convention, half of the square counts.
  [[nodiscard]] double operations() const {
    const auto columns = static_cast<double>(spec().query_heads * both_dims());
    if (asked_.count > 0) return 2.0 * asked_.count * key_starts_.back() * columns;
    const double squares = std::inner_product(lengths_.begin(), lengths_.end(), lengths_.begin(),
                                              0.0, std::plus<>(), std::multiplies<double>());
    return squares * columns;
  }

  [[nodiscard]] double time_us() const {
    const double us = bench::time_us(stream_, static_cast<int>(copies_.size()),
                                     [&](int copy) { plan_->execute(stream_, copies_[copy]); });
    check(0, 0);
    check(std::ssize(lengths_) - 1, spec().kv_heads - 1);
    return us;
  }

 private:
  [[nodiscard]] int64_t both_dims() const { return spec().head_dim + attention::value_dim(spec()); }

  /// Returns how many there are.
  int64_t deal_pages(const AttentionSpec& spec) {
    width_ = ceil_div(spec.max_context, spec.page_size);
    table_.assign(spec.max_batch * width_, -1);
    std::vector<int64_t> entries;
    for (int64_t i = 0; i < std::ssize(table_); ++i) {
      if (i % width_ * spec.page_size < lengths_[i / width_]) entries.push_back(i);
    }
    std::ranges::shuffle(entries, std::mt19937(1));
    for (int32_t page = 0; page < std::ssize(entries); ++page) table_[entries[page]] = page;
    return std::ssize(entries);
  }

  [[nodiscard]] Dims pool_shape(int64_t rows, int64_t heads, int64_t dim) const {
    const int64_t page_size = spec().page_size;
    return page_size > 0 ? Dims{rows / page_size, page_size, heads, dim} : Dims{rows, heads, dim};
  }

  /// The last queries of one sequence, for the heads of one KV head.
  void check(int64_t sequence, int64_t kv_head) const {
    const AttentionOperands& timed = copies_.back();
    const auto fetch = [&](const TensorView& view, int64_t begin, int64_t end, int64_t width) {
      const int64_t pitch = width * spec().kv_heads;
      return to_host(stream_, view.reshape({view.size() / pitch, pitch})
                                  .slice(0, begin, end)
                                  .slice(1, kv_head * width, (kv_head + 1) * width));
    };
    AttentionSpec one = spec();
    one.query_heads /= one.kv_heads;
    one.kv_heads = 1;
    const int64_t end = query_starts_[sequence + 1];
    const int64_t tokens = std::min<int64_t>(end - query_starts_[sequence], 8);
    if (tokens == 0) return;
    const auto heads = [&](const TensorView& view) {
      const int64_t dim = view.shape[2];
      return fetch(view, end - tokens, end, one.query_heads * dim)
          .reshape({tokens, one.query_heads, dim});
    };
    const int64_t first = one.page_size > 0 ? 0 : key_starts_[sequence];
    const int64_t rows =
        one.page_size > 0 ? timed.key.shape[0] * one.page_size : lengths_[sequence];
    const auto pool = [&](const TensorView& view) {
      const int64_t dim = view.shape[view.rank() - 1];
      return fetch(view, first, first + rows, dim).reshape(pool_shape(rows, 1, dim));
    };
    AttentionOperands sample{.query = heads(timed.query),
                             .key = pool(timed.key),
                             .value = pool(timed.value),
                             .output = heads(timed.output),
                             .key_scale = timed.key_scale,
                             .value_scale = timed.value_scale,
                             .query_scale = timed.query_scale};
    if (one.page_size > 0) {
      sample.page_table =
          TensorView::contiguous(&table_[sequence * width_], DType::I32, {1, width_});
      sample.key_lengths = TensorView::contiguous(&lengths_[sequence], DType::I32, {1});
    }
    if (one.tree)
      sample.draft_parents =
          TensorView::contiguous(parents_.data(), DType::I32, {1, asked_.count - 1});
    if (attention::deviation(one, sample).worst_share_of_bound > 1) {
      throw std::runtime_error(concat("wrong output in sequence ", sequence, " of ", timed.query,
                                      " with keys ", timed.key));
    }
  }

  Stream stream_;
  std::vector<int32_t> lengths_;
  Queries asked_;
  std::vector<int32_t> parents_;
  std::vector<int32_t> query_starts_{0};
  std::vector<int32_t> key_starts_{0};
  std::vector<int32_t> table_;
  int64_t width_ = 0;
  std::optional<AttentionPlan> plan_;
  std::vector<AttentionOperands> copies_;
};

struct Entry {
  bool decodes;
  Heads heads;
  Batch batch;
  int64_t page_size;
  AttentionFormat format;
};

std::string format_name(const Entry& entry) {
  if (entry.heads[2] != entry.heads[3]) return concat(entry.heads[2], "/", entry.heads[3]);
  return entry.format.fp8_queries ? "fp8"
         : entry.format.fp8_cache ? "fp8-cache"
         : entry.format.soft_cap  ? "soft-cap"
                                  : "bf16";
}

std::vector<Entry> entries_of(const AttentionCases& cases, bool decodes) {
  std::vector<Heads> all_heads{{32, 8, 128, 128}, {64, 8, 64, 64}};
  if (!decodes) all_heads.push_back({16, 8, 256, 256});
  if (!cases.heads.empty())
    all_heads = {{cases.heads[0], cases.heads[1], cases.heads[2], cases.heads.back()}};
  std::vector<Batch> batches{uniform(1, 512), uniform(1, 2048), uniform(1, 8192), uniform(1, 16384),
                             uniform(16, 1024)};
  if (decodes) {
    batches = {uniform(1, 1024),  uniform(1, 8192),  uniform(1, 131072),
               uniform(16, 4096), uniform(64, 4096), uniform(256, 1024),
               skewed()};
  }
  if (!cases.batch.empty()) batches = {uniform(cases.batch[0], cases.batch[1])};
  std::vector<Entry> entries;
  for (const Heads& heads : all_heads) {
    for (const Batch& batch : batches) {
      if (!decodes) entries.push_back({decodes, heads, batch, 0, cases.format});
      entries.push_back({decodes, heads, batch, kPageSize, cases.format});
    }
  }
  if (!cases.is_default()) return entries;
  if (decodes) {
    for (Entry entry : std::vector(entries)) {
      entry.format.fp8_cache = true;
      entries.push_back(entry);
    }
    return entries;
  }
  const auto add = [&](Heads heads, AttentionFormat format) {
    for (const int64_t keys : {2048, 8192}) {
      if (!format.fp8_cache) entries.push_back({false, heads, uniform(1, keys), 0, format});
      entries.push_back({false, heads, uniform(1, keys), kPageSize, format});
    }
  };
  add({32, 32, 192, 128}, {});
  add(all_heads[0], {.soft_cap = true});
  for (const Heads& heads : {all_heads[0], all_heads[2]}) {
    add(heads, {.fp8_cache = true});
    add(heads, {.fp8_queries = true});
  }
  return entries;
}

Case case_of(const Stream& stream, const Entry& entry, bool portable) {
  const auto [query_heads, kv_heads, head_dim, value_dim] = entry.heads;
  const AttentionFormat format = entry.format;
  return {stream,
          {.query_heads = query_heads,
           .kv_heads = kv_heads,
           .head_dim = head_dim,
           .page_size = entry.page_size,
           .cache = format.fp8_cache || format.fp8_queries ? DType::E4M3 : DType::BF16,
           .soft_cap = format.soft_cap ? kSoftCap : 0,
           .portable = portable,
           .value_dim = value_dim,
           .query = format.fp8_queries ? DType::E4M3 : DType::BF16},
          entry.batch.lengths,
          entry.decodes ? kDecode : kPrefill};
}

Row measure(const Stream& stream, const AttentionCases& cases, const Entry& entry, Floor& floor) {
  const auto [query_heads, kv_heads, head_dim, value_dim] = entry.heads;
  const std::vector<int32_t>& lengths = entry.batch.lengths;
  const Case timed = case_of(stream, entry, cases.portable);
  const double us = timed.time_us();
  Row row{{"suite", entry.decodes ? "decode" : "prefill"},
          {"format", format_name(entry)},
          {"case", entry.batch.name + (entry.page_size > 0 && !entry.decodes ? " paged" : "")},
          {"m", timed.spec().max_tokens},
          {"heads", query_heads},
          {"kv_heads", kv_heads},
          {"head_dim", head_dim},
          {"batch", lengths.size()},
          {"context", timed.spec().max_context},
          {"us", us}};
  if (value_dim != head_dim) row["value_dim"] = value_dim;
  if (entry.decodes) {
    const double floor_us = floor.read_us(timed.bytes());
    row["floor_us"] = floor_us;
    row["target_us"] = (timed.spec().cache == DType::E4M3 ? 1.12 : 1.05) * floor_us + 3.5;
  } else {
    row["tflops"] = timed.operations() / us / 1e6;
  }
  if (!entry.decodes && format_name(entry) == "fp8-cache") {
    Entry plain = entry;
    plain.format.fp8_cache = false;
    const double plain_us = case_of(stream, plain, cases.portable).time_us();
    row["peers"] = {{"bf16", plain_us}};
    row["target_us"] = 1.15 * plain_us;
  }
  return row;
}

AttentionSpec paged_spec(int64_t query_heads, DType cache, int64_t head_dim = 128) {
  return {.query_heads = query_heads,
          .kv_heads = 8,
          .head_dim = head_dim,
          .page_size = kPageSize,
          .cache = cache};
}

Row timed_row(const char* suite, const std::string& name, const Case& timed) {
  const AttentionSpec& spec = timed.spec();
  return {{"suite", suite},
          {"format", spec.cache == DType::E4M3 ? "fp8-cache" : "bf16"},
          {"case", name},
          {"m", spec.max_tokens},
          {"heads", spec.query_heads},
          {"head_dim", spec.head_dim},
          {"batch", spec.max_batch},
          {"context", spec.max_context},
          {"us", timed.time_us()}};
}

void run_verify_suite(const Stream& stream, Report& report) {
  report.expect(53);
  Floor floor(stream);
  std::optional<Cublas> cublas = Cublas::if_present(stream);
  const auto add = [&](const AttentionSpec& spec, const Batch& batch, Queries asked,
                       const char* kind) {
    const Case timed(stream, spec, batch.lengths, asked);
    Row row = timed_row("verify", concat(batch.name, ", ", kind, " of ", asked.count), timed);
    const double floor_us = floor.read_us(timed.bytes());
    row["floor_us"] = floor_us;
    if (cublas) {
      const double roof = std::max(floor_us, cublas->roof_us(DType::BF16, timed.operations() / 2));
      row["roof_us"] = roof;
      row["target_us"] = 1.2 * roof + 5;
    }
    report.add(row);
  };
  for (const DType cache : {DType::BF16, DType::E4M3}) {
    AttentionSpec spec = paged_spec(64, cache);
    for (const Batch& batch : {uniform(1, 8192), uniform(20, 4096), uniform(32, 4096)}) {
      for (const int32_t queries : {2, 3, 5, 8}) {
        for (const bool tree : {false, true}) {
          spec.tree = tree;
          add(spec, batch, {queries}, tree ? "tree" : "chain");
        }
      }
    }
    // As far as the host knows, this batch may have a prefill.
    add(paged_spec(64, cache), uniform(32, 4096), {3, true, false}, "ragged chain");
  }

  // A graph's unused slots have no keys, and either no queries or one.
  const AttentionSpec spec = paged_spec(32, DType::BF16);
  Batch sparse = uniform(1024, 0);
  sparse.lengths.back() = 4096;
  const Row alone = timed_row("verify", "1x4k, decode", Case(stream, spec, {4096}, kDecode));
  report.add(alone);
  for (const bool has_starts : {true, false}) {
    Row row =
        timed_row("verify", concat("1x4k, decode among 1023 ", has_starts ? "empty" : "keyless"),
                  Case(stream, spec, sparse.lengths, {1, has_starts}));
    row["target_us"] = 1.25 * alone["us"].get<double>();
    report.add(row);
  }
}

/// Times a spec beside the same without one of its options.
void add_comparison(const Stream& stream, const char* suite, const AttentionSpec& spec,
                    const Batch& batch, Queries asked, Report& report) {
  const std::string name = concat(batch.name, asked.count == 0   ? " prefill"
                                              : asked.count == 1 ? " decode"
                                                                 : " verify");
  Row row = timed_row(suite, name, Case(stream, spec, batch.lengths, asked));
  row["page_size"] = spec.page_size;
  row["plain_us"] =
      Case(stream, paged_spec(spec.query_heads, *spec.cache, spec.head_dim), batch.lengths, asked)
          .time_us();
  report.add(row);
}

void run_invariant_suite(const Stream& stream, Report& report) {
  report.expect(21);
  for (AttentionSpec spec : {paged_spec(32, DType::BF16), paged_spec(32, DType::E4M3),
                             paged_spec(64, DType::BF16, 64)}) {
    spec.batch_invariant = true;
    for (const Batch& batch :
         {uniform(1, 1024), uniform(32, 1024), uniform(1, 32768), uniform(64, 4096)})
      add_comparison(stream, "invariant", spec, batch, kDecode, report);
    add_comparison(stream, "invariant", spec, uniform(32, 1024), {5}, report);
    for (const int64_t keys : {2048, 8192})
      add_comparison(stream, "invariant", spec, uniform(1, keys), kPrefill, report);
  }
}

void run_pages_suite(const Stream& stream, Report& report) {
  report.expect(4);
  AttentionSpec spec = paged_spec(32, DType::BF16);
  for (const int64_t page_size : {48, 528}) {
    spec.page_size = page_size;
    add_comparison(stream, "pages", spec, uniform(16, 4096), kDecode, report);
    add_comparison(stream, "pages", spec, uniform(1, 2048), kPrefill, report);
  }
}

}  // namespace

double prefill_tflops(const Stream& stream, int64_t head_dim) {
  const Case timed =
      case_of(stream, {false, {32, 8, head_dim, head_dim}, uniform(1, 4096), 0, {}}, false);
  return timed.operations() / timed.time_us() / 1e6;
}

void run_attention_suites(const Stream& stream, const AttentionCases& cases, Report& report) {
  std::vector<Entry> entries;
  for (const bool decodes : {true, false}) {
    if (!cases.suite.empty() && cases.suite != (decodes ? "decode" : "prefill")) continue;
    std::ranges::move(entries_of(cases, decodes), std::back_inserter(entries));
  }
  report.expect(std::ssize(entries));
  Floor floor(stream);
  for (const Entry& entry : entries) report.add(measure(stream, cases, entry, floor));

  const bool runs_all = cases.suite.empty() && cases.is_default();
  if (runs_all || cases.suite == "verify") run_verify_suite(stream, report);
  if (runs_all || cases.suite == "invariant") run_invariant_suite(stream, report);
  if (runs_all || cases.suite == "pages") run_pages_suite(stream, report);
}

}  // namespace sluice::bench
