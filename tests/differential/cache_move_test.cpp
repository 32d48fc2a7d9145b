// CacheMovePlan on pools of every rank, against a gather from an untouched copy.

#include <cstring>
#include <numeric>

#include "differential/trial.hpp"

namespace sluice::differential_cache_move_test {
namespace {

using namespace test;

TEST_P(Differential, CacheMove) {
  run_trials(100, [](Trial& trial) {
    CacheMoveSpec spec{trial.coin() ? 0 : trial.extent(3, 8), 8 * trial.extent(6, 82),
                       trial.pick({DType::BF16, DType::F16, DType::E4M3, DType::U8})};
    if (spec.kv_heads > 0) spec.value_dim = 8 * trial.extent(6, 64);
    const int64_t sequences = trial.extent(4, 6), drafts = trial.extent(20, 255);
    const int64_t page_size = trial.pick({1, 4, 16, 48});
    const int64_t pages = sequences * (drafts + 1) / page_size + 1, count = pages * page_size;
    std::vector<int64_t> axes{pages, page_size};
    if (trial.coin()) {
      axes.insert(axes.begin(), trial.extent(3, 4));
    } else if (spec.kv_heads > 0 && trial.coin()) {
      axes = {count};
    }
    trial.note(spec.cache, Dims(axes), ", ", spec.kv_heads, " heads, ", drafts, " drafts");

    const bool is_ragged = trial.coin();
    std::vector<int64_t> slots = permutation(trial, count), origins(count), starts{0};
    std::vector<int64_t> paths(sequences * drafts, -1);
    std::iota(origins.begin(), origins.end(), 0);
    for (int64_t sequence = 0; sequence < sequences; ++sequence) {
      const int64_t first = starts.back() + 1, own = is_ragged ? trial.between(0, drafts) : drafts;
      const int64_t longest_skip = trial.pick({1, 2, 30});
      int64_t step = 0;
      for (int64_t draft = trial.between(0, 2); draft < own;
           draft += trial.between(1, longest_skip)) {
        paths[sequence * drafts + step] = draft;
        origins[slots[first + step++]] = slots[first + draft];
      }
      starts.push_back(first + own);
    }
    slots.resize(starts.back());

    const auto pool = [&](DType dtype, std::initializer_list<int64_t> token) {
      std::vector<int64_t> shape = axes;
      std::ranges::remove_copy(token, std::back_inserter(shape), 0);
      return generate_bytes({byte_size(dtype, element_count(Dims(shape)))},
                            [&](int64_t) { return trial.between(0, 255); })
          .reinterpret(dtype, Dims(shape));
    };
    CacheMoveOperands before{
        .key_cache = pool(spec.cache, {spec.kv_heads, spec.head_dim}),
        .slots = index_tensor(trial.index_type(), slots),
        .path =
            index_tensor(trial.pick({DType::I32, DType::I64}), paths).reshape({sequences, drafts})};
    if (spec.value_dim) before.value_cache = pool(spec.cache, {spec.kv_heads, *spec.value_dim});
    if (!spec.value_dim && trial.coin()) before.key_scales = pool(DType::F32, {});
    if (is_ragged) before.query_starts = index_tensor(trial.index_type(), starts);
    const CacheMoveOperands after = run_scattered<CacheMovePlan>(trial, spec, before);

    const int64_t rows = element_count(Dims(axes));
    for (const auto member : {&CacheMoveOperands::key_cache, &CacheMoveOperands::value_cache,
                              &CacheMoveOperands::key_scales}) {
      if (!(before.*member).is_set()) continue;
      const std::vector<uint8_t> old = bytes_of(before.*member), now = bytes_of(after.*member);
      const int64_t width = std::ssize(old) / rows;
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t origin = row - row % count + origins[row % count];
        ASSERT_EQ(std::memcmp(&now[row * width], &old[origin * width], width), 0) << "row " << row;
      }
    }
  });
}

}  // namespace
}  // namespace sluice::differential_cache_move_test
