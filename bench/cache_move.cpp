#include "cache_move.hpp"

#include <cstring>
#include <numeric>

#include "core/fail.hpp"
#include "data.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

/// A tree and its root fill one page. The path's first source is also a destination.
constexpr int64_t kTreePage = 16;
constexpr std::array kAcceptedPath{1, 4, 8, 13};

Row time_move(const Stream& stream, Floor& floor, const char* name, const CacheMoveSpec& spec,
              int64_t layers, int64_t batch) {
  const int64_t width = std::max<int64_t>(spec.kv_heads, 1) * spec.head_dim;
  const int64_t pools = spec.kv_heads > 0 ? 2 : 1;
  const int64_t bytes = 2 * std::ssize(kAcceptedPath) * pools * layers * batch * width * 2;
  const int copies = std::min(rotation_count(bytes), 256);
  const int64_t pages = copies * batch;
  const auto shaped = [&](const TensorView& rows, int64_t count) {
    return rows.reshape(spec.kv_heads > 0
                            ? Dims{count, pages, kTreePage, spec.kv_heads, spec.head_dim}
                            : Dims{count, pages, kTreePage, spec.head_dim});
  };
  const int64_t layer_slots = pages * kTreePage;
  const TensorView all =
      random_activations(stream, spec.cache, pools * layers * layer_slots, width);

  std::vector<int> slots(layer_slots), path(batch * (kTreePage - 1), -1);
  std::iota(slots.begin(), slots.end(), 0);
  for (int64_t sequence = 0; sequence < batch; ++sequence)
    std::ranges::copy(kAcceptedPath, path.begin() + sequence * (kTreePage - 1));
  const TensorView all_slots = to_device(stream, host_view(slots));
  const TensorView paths = to_device(stream, host_view(path).reshape({batch, kTreePage - 1}));
  const CacheMovePlan plan(stream, spec);
  const auto move = [&](int copy, int64_t first_layer, int64_t count) {
    const auto pool = [&](int64_t first) {
      return shaped(all.slice(0, first * layer_slots, (first + count) * layer_slots), count);
    };
    CacheMoveOperands operands{
        .key_cache = pool(first_layer),
        .slots = all_slots.slice(0, copy * batch * kTreePage, (copy + 1) * batch * kTreePage),
        .path = paths};
    if (pools > 1) operands.value_cache = pool(layers + first_layer);
    plan.execute(stream, operands);
  };

  const double us = time_us(stream, copies, [&](int copy) { move(copy, 0, layers); });
  const auto last_draft = [&](int64_t draft) {
    const int64_t row = all.shape[0] - kTreePage + 1 + draft;
    return to_host(stream, all.slice(0, row, row + 1));
  };
  if (std::memcmp(last_draft(kAcceptedPath.size() - 1).data, last_draft(kAcceptedPath.back()).data,
                  2 * width) != 0) {
    throw std::runtime_error(concat("a draft did not move in ", name));
  }
  const double by_layer = time_us(stream, std::min(copies, 32), [&](int copy) {
    for (int64_t layer = 0; layer < layers; ++layer) move(copy, layer, 1);
  });
  return {{"suite", "move"},
          {"format", "bf16"},
          {"case", name},
          {"m", batch * std::ssize(kAcceptedPath)},
          {"batch", batch},
          {"us", us},
          {"floor_us", floor.read_us(bytes)},
          {"peers", {{"by-layer", by_layer}}}};
}

}  // namespace

void run_move_suite(const Stream& stream, Report& report) {
  report.expect(4);
  Floor floor(stream);
  for (const int64_t batch : {1, 64}) {
    report.add(time_move(stream, floor, "32 layers, 8 heads of 128", {8, 128}, 32, batch));
    report.add(time_move(stream, floor, "61 layers of MLA", {0, 576}, 61, batch));
  }
}

}  // namespace sluice::bench
