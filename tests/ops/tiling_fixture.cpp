#include "ops/tiling_fixture.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "core/fail.hpp"
#include "ops/linear/schedule.hpp"
#include "ops/linear_fixture.hpp"
#include "ops/moe/schedule.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice::tiling_fixture {
namespace {

using device::Tiling;
using test::GemmKernel;

struct TilingHash {
  size_t operator()(const Tiling& t) const {
    size_t hash = 0;
    for (const int value : {t.rows, t.warps_n, t.tiles_per_warp, t.warps_k, t.chunks_per_warp,
                            t.cluster, t.stages, t.queue, t.row_bytes, static_cast<int>(t.feed)}) {
      hash = hash * 131 + value;
    }
    return hash;
  }
};

/// Adds the kernels of one kind of weight.
class Sweep {
 public:
  Sweep(std::vector<GemmKernel>& kernels, int kind, const DeviceProperties& device)
      : kernels_(kernels), kind_(kind), device_(device), random_(kind) {}

  /// Offers depend on the rows and on K, so those are stepped through.
  void add_offers(bool portable, BlockScaledMma block_scaled = {}) {
    for (int rows = 1; rows <= 520; rows += std::min(rows, 8)) {
      const LinearSpec spec{weight(4096, 4096), rows, {}, {}, portable};
      gemm::Problem problem = problem_of(spec, device_, block_scaled);
      problem.rows = rows;
      offer(problem, {spec});
    }
    for (int64_t k = 128; k <= 1 << 16; k *= 2) {
      for (const bool gathers : {false, true}) {
        for (const int rows : {1, 512}) {
          offer(BankGemm({.linear = {weight(4096, k), rows, {}, {}, portable},
                          .load = {8, 1, true},
                          .gathers = gathers,
                          .block_scaled = block_scaled},
                         device_));
        }
      }
      const LinearSpec spec{weight(4096, k), 4, {}, {}, portable, true};
      for (const Tiling& tiling : normalizing(spec)) {
        gemm::Problem problem = problem_of(spec, device_);
        problem.rows = tiling.rows;
        problem.normalizes = true;
        offer(problem, {spec});
      }
      // Only a layer of experts quantises rows in its loader.
      if (!takes_quantized_input(spec.weight) || block_scaled != BlockScaledMma::None) continue;
      for (const BankGemm& product : layer(k, 1024, 64, portable).gemms) offer(product);
    }
  }

  /// Choices depend on the whole spec, so those are sampled.
  void add_choices(bool portable) {
    LinearSpec spec{weight(extent(18), 32 + 32 * extent(10)), extent(13), {}, {}, portable};
    for (const RowRange& range : choose_schedule(spec, device_).ranges) {
      add({range.tiling}, {spec}, true);
    }
    const gemm::GroupLoad load{static_cast<int>(extent(10)),
                               static_cast<double>(std::min(spec.max_rows, extent(10))),
                               random_.coin()};
    choose(BankGemm({spec, load, random_.coin()}, device_));
    if (spec.weight.activation != DType::F32 && random_.between(0, 3) == 0) {
      const MoeSchedule schedule =
          layer(32 + 32 * extent(8), 32 + 32 * extent(9), extent(12), portable);
      for (const BankGemm& product : schedule.gemms) choose(product);
    }
    spec.normalizes = true;
    add(normalizing(spec), {spec}, true);
  }

 private:
  [[nodiscard]] WeightSpec weight(int64_t n, int64_t k) const {
    WeightSpec spec = test::all_weight_kinds()[kind_];
    spec.n = n;
    spec.k = k;
    return spec;
  }
  [[nodiscard]] std::vector<Tiling> normalizing(const LinearSpec& spec) const {
    if (bit_width(spec.weight.activation) != 16) return {};
    return normalizing_tilings(spec, device_);
  }

  /// From 1 to 2^bits, evenly on a log scale.
  int64_t extent(int bits) {
    return std::llround(std::exp2(static_cast<double>(random_.between(0, 100 * bits)) / 100));
  }

  MoeSchedule layer(int64_t hidden, int64_t inner, int64_t max_tokens, bool portable) {
    const int64_t experts = extent(9);
    MoeSpec spec{.gate_up = {weight(2 * inner, hidden), experts},
                 .down = {weight(hidden, inner), experts},
                 .top_k = extent(4),
                 .max_tokens = max_tokens,
                 .portable = portable};
    spec.gate_up.weight.gating = Gating::Halves;
    return {spec, device_};
  }

  void offer(const gemm::Problem& problem, const BankGemmSpec& spec) {
    add(gemm::candidate_tilings(problem, device_), spec, false);
  }
  void offer(const BankGemm& product) { offer(product.problem(), product.spec()); }
  void choose(const BankGemm& product) { add({product.tiling()}, product.spec(), true); }

  void add(const std::vector<Tiling>& tilings, const BankGemmSpec& spec, bool is_chosen) {
    const auto shared = std::make_shared<const BankGemmSpec>(spec);
    auto& places = places_[spec.types.inputs];
    for (const Tiling& tiling : tilings) {
      const auto [place, is_new] = places.try_emplace(tiling, kernels_.size());
      if (is_new) kernels_.push_back({tiling, shared, kind_, false});
      if (is_chosen) kernels_[place->second].is_chosen = true;
    }
  }

  std::vector<GemmKernel>& kernels_;
  int kind_;
  const DeviceProperties& device_;
  test::Random random_;
  /// In `kernels_`, by how the loader converts inputs.
  std::map<std::string, std::unordered_map<Tiling, size_t, TilingHash>> places_;
};

/// What a cover varies, each as a number below kValues.
struct Parameters {
  static constexpr int kValues = 128;
  static constexpr int kOfTiling = 8;
  static constexpr int kBesideFormat = 6;

  explicit Parameters(const GemmKernel& kernel) {
    const Tiling& t = kernel.tiling;
    const bool is_f32 = kernel.spec->linear.weight.activation == DType::F32;
    const int tile = t.tile.is_w4a8()          ? 6
                     : !t.tile.is_plain()      ? int{t.tile.has_wide_codes()}
                     : t.tile.has_block_scales ? 2
                     : t.tile.promotes         ? 3
                     : is_f32                  ? 4
                                               : 5;
    const int loader = 2 * static_cast<int>(t.feed) + (t.stages_output || t.row_bytes > 0);
    const int rows = t.rows / 8 + std::min(t.rows, 8) + (t.slices > 1 ? 64 : 0);
    const int warps = t.warps_n + (t.warps_k > 1 ? 32 : 0);
    const int cluster_or_queue = t.is_grouped() ? t.queue : t.multicasts ? 0 : t.cluster;
    of_tiling = {tile,
                 loader,
                 rows,
                 warps,
                 t.tiles_per_warp,
                 t.chunks_per_warp,
                 cluster_or_queue,
                 2 * t.stages + t.residents};
    beside_format = {loader,
                     t.rows <= 16   ? 0
                     : t.rows <= 64 ? 1
                                    : 2,
                     t.warps_k > 1,
                     t.tiles_per_warp,
                     t.chunks_per_warp,
                     t.cluster > 1};
  }

  std::array<int, kOfTiling> of_tiling{};
  /// A format's dequantiser meets only these. Beside the others, its kind of tile stands for it.
  std::array<int, kBesideFormat> beside_format{};
};

/// Numbers each pair of values from 1 on, as it first comes up in each main loop.
class PairNumbers {
 public:
  static constexpr int kPairs =
      Parameters::kBesideFormat + Parameters::kOfTiling * (Parameters::kOfTiling - 1) / 2;

  std::vector<int> of(const GemmKernel& kernel) {
    const Parameters parameters(kernel);
    const int engine =
        kernel.tiling.is_block_scaled() ? -1 : static_cast<int>(kernel.tiling.engine);
    const int main_loop = 2 * engine + kernel.tiling.is_grouped();
    std::vector<int>& tables = tables_[main_loop];
    tables.resize(kPairs * kTableSize);
    std::vector<int> pairs(kPairs);
    int place = 0;
    const auto add = [&](int first, int second) {
      int& number = tables.at(place * kTableSize + first * Parameters::kValues + second);
      if (number == 0) number = ++count_;
      pairs[place++] = number;
    };
    for (const int value : parameters.beside_format) add(kernel.kind, value);
    for (int i = 0; i < Parameters::kOfTiling; ++i) {
      for (int j = 0; j < i; ++j) add(parameters.of_tiling[i], parameters.of_tiling[j]);
    }
    return pairs;
  }

  [[nodiscard]] int count() const { return count_; }

 private:
  static constexpr int kTableSize = Parameters::kValues * Parameters::kValues;

  std::map<int, std::vector<int>> tables_;
  int count_ = 0;
};

}  // namespace
}  // namespace sluice::tiling_fixture

namespace sluice::test {

std::ostream& operator<<(std::ostream& out, const GemmKernel& kernel) {
  const std::string text = gemm::gemm_kernel(kernel.tiling, gemm_types(kernel.spec->linear)).text;
  const size_t first = text.find("{.engine");
  return out << kernel.spec->linear.weight << ", " << kernel.spec->types.inputs << ", "
             << text.substr(first, text.find(';', first) - first);
}

std::vector<GemmKernel> offered_kernels(const DeviceProperties& device) {
  std::vector<GemmKernel> kernels;
  for (int kind = 0; kind < std::ssize(all_weight_kinds()); ++kind) {
    tiling_fixture::Sweep sweep(kernels, kind, device);
    for (const bool portable : {false, true}) sweep.add_offers(portable);
    if (takes_microscaled_input(all_weight_kinds()[kind]))
      sweep.add_offers(true, BlockScaledMma::Emulated);
    for (int sample = 0; sample < 200; ++sample) sweep.add_choices(sample % 4 == 0);
  }
  return kernels;
}

std::vector<GemmKernel> invariant_kernels(const DeviceProperties& device) {
  std::map<std::tuple<device::Engine, device::Feed, int>, std::vector<GemmKernel>> classes;
  for (int kind = 0; kind < std::ssize(all_weight_kinds()); ++kind) {
    for (const int variant : {0, 1, 2, 3}) {
      LinearSpec spec{.weight = all_weight_kinds()[kind],
                      .max_rows = variant / 2 == 0 ? 16 : 64,
                      .portable = variant % 2 == 1,
                      .batch_invariant = true};
      spec.weight.n = spec.weight.k = 4096;
      const auto add = [&](const gemm::Problem& problem, const BankGemmSpec& whole) {
        const auto shared = std::make_shared<const BankGemmSpec>(whole);
        for (const device::Tiling& t : gemm::candidate_tilings(problem, device)) {
          if (t.consumer_warps() <= 6 && t.warps_k == 1)
            classes[{t.engine, t.feed, t.warps_n}].push_back({t, shared, kind, false});
        }
      };
      gemm::Problem dense = problem_of(spec, device);
      dense.rows = static_cast<int>(spec.max_rows);
      add(dense, {spec});
      for (const bool gathers : {false, true}) {
        const BankGemm grouped({spec, {8, 1, true}, gathers}, device);
        add(grouped.problem(), grouped.spec());
      }
    }
  }
  Random random(1);
  std::vector<GemmKernel> kernels;
  kernels.reserve(classes.size());
  for (const auto& [key, alike] : classes)
    kernels.push_back(alike[random.between(0, std::ssize(alike) - 1)]);
  return kernels;
}

std::vector<GemmKernel> pairwise_cover(const std::vector<GemmKernel>& kernels, uint64_t seed) {
  std::vector<size_t> order(kernels.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937_64(seed));
  constexpr int kPairs = tiling_fixture::PairNumbers::kPairs;
  tiling_fixture::PairNumbers numbers;
  std::vector<std::vector<int>> pairs(kernels.size());
  for (const size_t index : order) pairs[index] = numbers.of(kernels[index]);

  std::vector<char> is_covered(numbers.count() + 1);
  std::vector<GemmKernel> cover;
  for (const bool is_chosen : {true, false}) {
    // Greedy: a kernel waits in the bucket of the new pairs that it had when last counted.
    std::vector<std::vector<size_t>> buckets(kPairs + 1);
    std::ranges::copy_if(order, std::back_inserter(buckets.back()),
                         [&](size_t index) { return kernels[index].is_chosen == is_chosen; });
    for (int most = kPairs; most > 0; --most) {
      for (const size_t index : buckets[most]) {
        int fresh = 0;
        for (const int pair : pairs[index]) fresh += 1 - is_covered[pair];
        if (fresh < most) {
          buckets[fresh].push_back(index);
          continue;
        }
        for (const int pair : pairs[index]) is_covered[pair] = 1;
        cover.push_back(kernels[index]);
      }
    }
  }
  return cover;
}

}  // namespace sluice::test
