#include "ops/attention_fixture.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "core/fail.hpp"
#include "core/sizes.hpp"
#include "ops/attention/batch.hpp"
#include "ops/attention/reference.hpp"

namespace sluice::test {
namespace {

template <class Copy>
TensorView copy_with_strides(const TensorView& view, const Copy& copy) {
  if (!view.is_set()) return view;
  int64_t span = view.size() > 0 ? 1 : 0;
  for (int axis = 0; span > 0 && axis < view.rank(); ++axis) {
    span += (view.shape[axis] - 1) * view.strides[axis];
  }
  TensorView result =
      copy(TensorView::contiguous(view.data, view.dtype, {span}, view.device, view.owner));
  result.shape = view.shape;
  result.strides = view.strides;
  return result;
}

TensorView not_numbers(DType dtype, const Dims& shape) {
  TensorView tensor = host_tensor(dtype, shape);
  std::fill_n(static_cast<uint8_t*>(tensor.data), tensor.size_bytes(), 0xFF);
  return tensor;
}

/// Fills rows with random stretches of one pattern, which is much faster than drawing each value.
class RowFiller {
 public:
  RowFiller(Random& random, DType dtype, int64_t longest_row)
      : random_(random), pattern_(random.normal(dtype, {kStarts + longest_row})) {}

  void fill(const TensorView& tensor, int64_t row) {
    const DType dtype = tensor.dtype;
    const int64_t length = tensor.shape[tensor.rank() - 2] * tensor.shape[tensor.rank() - 1];
    std::memcpy(
        static_cast<uint8_t*>(tensor.data) + byte_size(dtype, row * length),
        static_cast<uint8_t*>(pattern_.data) + byte_size(dtype, random_.between(0, kStarts)),
        byte_size(dtype, length));
  }

 private:
  static constexpr int64_t kStarts = 20000;
  Random& random_;
  TensorView pattern_;
};

TensorView starts_of(const std::vector<Lengths>& lengths, int64_t Lengths::*member) {
  std::vector<int64_t> starts{0};
  for (const Lengths& each : lengths) starts.push_back(starts.back() + each.*member);
  return integers(starts);
}

int64_t last_of(const TensorView& starts) {
  return static_cast<const int32_t*>(starts.data)[starts.size() - 1];
}

void add_cache(AttentionCase& given, const std::vector<Lengths>& lengths, Random& random) {
  const AttentionSpec& spec = given.spec;
  AttentionOperands& operands = given.operands;
  const DType dtype = spec.cache.value_or(spec.dtype);
  const int64_t page_size = spec.page_size;
  const TensorView starts = starts_of(lengths, &Lengths::keys);
  const int64_t width = page_size > 0 ? ceil_div(spec.max_context, page_size) : 0;
  std::vector<int64_t> table(spec.max_batch * width, -1);
  std::vector<int64_t> free_pages(page_size > 0 ? last_of(starts) / page_size + spec.max_batch + 1
                                                : 0);
  std::iota(free_pages.begin(), free_pages.end(), 0);
  std::shuffle(free_pages.begin(), free_pages.end(), std::mt19937(random.between(0, 1000)));
  const auto pool = [&](int64_t dim) {
    return not_numbers(dtype, page_size > 0
                                  ? Dims{std::ssize(free_pages), page_size, spec.kv_heads, dim}
                                  : Dims{last_of(starts), spec.kv_heads, dim});
  };
  operands.key = pool(spec.head_dim);
  operands.value = pool(attention::value_dim(spec));

  RowFiller filler(random, dtype,
                   spec.kv_heads * std::max(spec.head_dim, attention::value_dim(spec)));
  std::vector<int64_t> key_lengths;
  for (const auto& [queries, keys] : lengths) {
    const int64_t sequence = std::ssize(key_lengths);
    key_lengths.push_back(keys);
    const int64_t position = std::max<int64_t>(keys - queries, 0);
    int64_t first = spec.chunk > 0 ? position / spec.chunk * spec.chunk : 0;
    if (spec.window > 0) first = std::max(first, position - spec.window + 1);
    for (int64_t key = first; key < keys; ++key) {
      int64_t row = static_cast<const int32_t*>(starts.data)[sequence] + key;
      if (page_size > 0) {
        int64_t& page = table[sequence * width + key / page_size];
        if (page < 0) {
          page = free_pages.back();
          free_pages.pop_back();
        }
        row = page * page_size + key % page_size;
      }
      filler.fill(operands.key, row);
      filler.fill(operands.value, row);
    }
  }
  if (page_size == 0) {
    operands.key_starts = starts;
    return;
  }
  operands.page_table = integers(table).reshape({spec.max_batch, width});
  operands.key_lengths = integers(key_lengths);
}

}  // namespace

TensorView with_strides_on_device(const Stream& stream, const TensorView& view) {
  return copy_with_strides(view, [&](const TensorView& span) { return to_device(stream, span); });
}

TensorView with_strides_on_host(const Stream& stream, const TensorView& view) {
  return copy_with_strides(view, [&](const TensorView& span) { return to_host(stream, span); });
}

TensorView integers(const std::vector<int64_t>& values) {
  TensorView tensor = host_tensor(DType::I32, {std::ssize(values)});
  std::copy(values.begin(), values.end(), static_cast<int32_t*>(tensor.data));
  return tensor;
}

TensorView transposed(TensorView view, int first, int second) {
  std::swap(view.shape[first], view.shape[second]);
  std::swap(view.strides[first], view.strides[second]);
  return view;
}

void run_after_late_write(const Stream& stream, const TensorView& indices,
                          const std::function<void()>& enqueue) {
  const SelectRowsPlan select(stream, {.dtype = DType::I32});
  const PackedWeight weight =
      pack(stream, MatrixView{.codes = filled(DType::BF16, {8192, 256}, 1)});
  const LinearPlan delay(stream, {.weight = weight.spec(), .max_rows = 1});
  const LinearOperands delayed{.input = to_device(stream, filled(DType::BF16, {1, 256}, 1)),
                               .weight = weight,
                               .output = stream.allocate(DType::BF16, {1, 8192})};
  const TensorView first = to_device(stream, integers({0}));
  const TensorView stale = indices.reshape({1, indices.size()});
  const TensorView right = to_device(stream, to_host(stream, stale));
  stream.fill(stale, 3);
  stream
      .capture([&] {
        delay.execute(stream, delayed);
        select.execute(stream, {.input = right, .indices = first, .output = stale});
        enqueue();
      })
      .launch(stream);
}

std::string text_of(const AttentionSpec& spec) {
  return concat(spec.query_heads, " query and ", spec.kv_heads, " KV heads of ", spec.head_dim, "/",
                attention::value_dim(spec), " in ", spec.dtype, ", cache ",
                spec.cache.value_or(spec.dtype), ", queries ", spec.query.value_or(spec.dtype),
                ", page size ", spec.page_size, ", causal ", spec.causal, ", window ", spec.window,
                ", chunk ", spec.chunk, ", gate ", static_cast<int>(spec.gate),
                spec.gate_per_head ? " per head" : "", ", soft cap ", spec.soft_cap, ", portable ",
                spec.portable, spec.tree ? ", trees" : "",
                spec.batch_invariant ? ", batch-invariant" : "", ", at most ", spec.max_tokens,
                " tokens, ", spec.max_batch, " sequences and ", spec.max_context, " keys");
}

AttentionCase::AttentionCase(const AttentionSpec& shape, const std::vector<Lengths>& lengths,
                             uint64_t seed)
    : spec(shape) {
  operands.query_starts = starts_of(lengths, &Lengths::queries);
  const int64_t tokens = last_of(operands.query_starts);
  spec.max_tokens = std::max<int64_t>({spec.max_tokens, tokens, 1});
  spec.max_batch = std::ssize(lengths);
  for (const Lengths& each : lengths)
    spec.max_context = std::max<int64_t>({spec.max_context, each.keys, 1});

  Random random(seed);
  const DType query = spec.query.value_or(spec.dtype);
  operands.query = host_tensor(query, {tokens, spec.query_heads, spec.head_dim});
  RowFiller filler(random, query, spec.query_heads * spec.head_dim);
  for (int64_t token = 0; token < tokens; ++token) filler.fill(operands.query, token);
  add_cache(*this, lengths, random);
  operands.output = not_numbers(spec.dtype, {tokens, spec.query_heads, attention::value_dim(spec)});
  operands.lse = not_numbers(DType::F32, {tokens, spec.query_heads});
  if (spec.gate_per_head) {
    operands.gate = random.normal(random.pick({DType::F32, spec.dtype}), operands.lse.shape);
  } else if (spec.gate != OutputGate::None) {
    operands.gate = random.normal(spec.dtype, operands.output.shape);
  }
  if (spec.tree) {
    operands.draft_parents = host_tensor(DType::I32, {spec.max_batch, 64});
    auto* parents = static_cast<int32_t*>(operands.draft_parents.data);
    for (int i = 0; i < operands.draft_parents.size(); ++i) {
      const int before = i % 64 - 1;
      parents[i] = random.coin() ? before : static_cast<int>(random.between(-1, before));
    }
  }
  // A few keys then have most of the weight, so that a wrong one shows.
  operands.scale = 3 / std::sqrt(spec.head_dim);
}

AttentionOperands AttentionCase::on(const Stream& stream) const {
  AttentionOperands copy = operands;
  for (const OperandInfo& row : AttentionPlan::operands()) {
    if (row.kind != OperandInfo::Kind::Tensor) continue;
    row.in<TensorView>(&copy) = with_strides_on_device(stream, row.in<TensorView>(&copy));
  }
  return copy;
}

AttentionPlan AttentionTest::plan_for(AttentionSpec spec) const {
  spec.portable = GetParam() == AttentionPath::GpuPortable;
  return {stream(), spec};
}

std::vector<Fault> AttentionTest::run(AttentionCase& given) const {
  const AttentionPlan plan = plan_for(given.spec);
  const AttentionOperands operands = given.on(stream());
  plan.execute(stream(), operands);
  std::vector<Fault> faults = plan.status().take_blocking();
  fetch_results(given, operands);
  return faults;
}

void AttentionTest::fetch_results(AttentionCase& given, const AttentionOperands& on_device) const {
  given.operands.output = with_strides_on_host(stream(), on_device.output);
  given.operands.lse = with_strides_on_host(stream(), on_device.lse);
}

void AttentionTest::expect_within_bound(const AttentionCase& given) {
  const AttentionSpec& spec = given.spec;
  const auto [share, token, head] = attention::deviation(spec, given.operands);
  EXPECT_LE(share, 1) << "token " << token << ", head " << head << " of " << given.operands.query
                      << " with " << given.operands.key << ", window " << spec.window;
  if (spec.query != DType::E4M3) return;
  // That bound allows for FP8's worst case, so this holds the usual one far below it.
  AttentionOperands exact = given.operands;
  exact.output = not_numbers(DType::F32, exact.output.shape);
  exact.lse = {};
  device::FaultRecord ignored{};
  attention::reference(spec, exact, &ignored);
  const Values actual = values_of(given.operands.output), expected = values_of(exact.output);
  double error = 0, norm = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  EXPECT_LE(std::sqrt(error), 0.025 * std::sqrt(norm)) << text_of(spec);
}

void AttentionTest::expect_right(AttentionCase given) const {
  EXPECT_THAT(run(given), testing::IsEmpty());
  expect_within_bound(given);
}

}  // namespace sluice::test
