#include "plan/plan.hpp"

#include <cmath>

#include "ops/attention/batch.hpp"
#include "ops/top_k/kernels/arguments.cuh"
#include "sluice/ops/top_k.hpp"

namespace sluice {

template <>
struct Op<TopKSpec> : OpOf<TopKPlan> {
  using Arguments = device::top_k::Arguments;
  using Candidates = device::top_k::Candidates;
  static constexpr const char* kName = "TopKPlan";

  static void check(const Spec& spec) {
    require_range("k", spec.k, 1, device::top_k::kMostK);
    require_range("max_rows", spec.max_rows, 1, 1 << 24);
    require_range("max_length", spec.max_length, 1, 1 << 24);
    if (spec.page_size != 0) attention::require_page_size(spec.page_size, "0 or ");
  }
  static Symbols symbols(const Spec& spec) {
    return {{"k", spec.k},
            {"page_size", spec.page_size},
            {"rows", size_up_to(spec.max_rows)},
            {"width", AtMost{spec.max_length}}};
  }
  static OperandTable table(const Operands& o) {
    return {
        reads("scores", o.scores, "f32[rows, width]", ""),
        reads("lengths", o.lengths, "index[rows] | none",
              "The scores that count in each row. Left out, all do."),
        reads("page_table", o.page_table, "index[batch, most_pages] with page_size",
              "Each sequence's pages, in order."),
        reads("sequences", o.sequences, "index[rows] with page_size | none",
              "Each row's row of page_table. Left out, they are in the same order."),
        writes("output", o.output, "index[rows, k]", "Positions or, with page_size, their slots.")};
  }
  static void check(const Spec& spec, const Operands& o) {
    require(
        spec.page_size == 0 || o.sequences.is_set() || o.page_table.shape[0] == o.scores.shape[0],
        "page_table: expected a row for each of the ", o.scores.shape[0],
        " rows of scores, or sequences, got ", o.page_table);
  }

  static Arguments arguments(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    const int64_t width = o.scores.shape[1];
    const Dims& table = o.page_table.shape;
    const bool is_paged = spec.page_size > 0;
    // An empty table may have no address, and then no row can be long enough to need one.
    const int64_t room = !is_paged ? width : table[0] == 0 ? 0 : table[1] * spec.page_size;
    return {.input = {static_cast<float*>(o.scores.data), nullptr, o.scores.strides[0]},
            .k = static_cast<int>(spec.k),
            .rows = static_cast<int>(o.scores.shape[0]),
            .lengths = static_cast<const uint32_t*>(o.lengths.data),
            .width = static_cast<uint32_t>(width),
            .page_table = static_cast<const uint32_t*>(o.page_table.data),
            .table_stride = o.page_table.strides[0],
            .sequences = static_cast<const uint32_t*>(o.sequences.data),
            .sequence_count = static_cast<uint32_t>(table[0]),
            .most_length = static_cast<uint32_t>(std::min(width, room)),
            .page_size = device::attention::PageSize::of(is_paged ? spec.page_size : 1),
            .output = static_cast<int*>(o.output.data),
            .output_stride = o.output.strides[0],
            .status = faults};
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    const Arguments all = arguments(spec, o, faults);
    for (int row = 0; row < all.rows; ++row) {
      const float* scores = all.input.scores + row * all.input.stride;
      std::vector<int> order(all.length_of(row));
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, [&](int a, int b) {
        return scores[a] > scores[b] || (std::isnan(scores[a]) && !std::isnan(scores[b]));
      });
      order.resize(std::min<size_t>(order.size(), all.k));
      std::ranges::sort(order);
      for (int i = 0; i < all.k; ++i) {
        all.output[row * all.output_stride + i] =
            i < std::ssize(order) ? all.result(row, order[i]) : -1;
      }
    }
  }

  Op(const Spec& /*spec*/, KernelList& kernels) {
    BuiltinKernel source = entry_kernel("top_k", "ops/top_k/kernels/select.cuh", "top_k::Arguments",
                                        "top_k::kThreads", "top_k::select(arguments)");
    source.wants_l1 = true;
    kernel = kernels.add(source);
  }

  /// What the even and the odd rounds keep.
  static std::array<Candidates, 2> workspace(const Spec& spec, Carver& carver, int64_t rows) {
    std::array<Candidates, 2> kept{};
    auto length = static_cast<int>(spec.max_length);
    for (Candidates& each : kept) {
      if (length <= device::top_k::kChunk) break;
      length = device::top_k::survivors(length, static_cast<int>(spec.k));
      each = {carver.take<float>(Area::Scratch, rows * length),
              carver.take<int>(Area::Scratch, rows * length), length};
    }
    return kept;
  }
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    using device::top_k::kChunk;
    Arguments all = arguments(spec, o, launches.faults());
    all.resident_blocks = launches.device().multiprocessors;
    const std::array<Candidates, 2> kept = workspace(spec, launches.workspace(), all.rows);
    for (auto length = static_cast<int>(all.width);; ++all.round) {
      all.kept = kept[all.round % 2];
      const Grid grid{all.rows, std::max<int64_t>(ceil_div(length, kChunk), 1)};
      launches.add(kernel, pdl_launch(grid, device::top_k::kThreads), all);
      if (length <= kChunk) return;
      length = device::top_k::survivors(length, all.k);
      all.input = all.kept;
    }
  }

  KernelId kernel;
};

template class Plan<TopKSpec, TopKOperands>;

}  // namespace sluice
