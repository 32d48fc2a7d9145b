#include "weights/pack/joining.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/fail.hpp"
#include "weights/pack/kernels/arguments.cuh"
#include "weights/pack/weight_spec.hpp"
#include "weights/stored/stored.hpp"

namespace sluice {
namespace {

/// The columns sorted by group, or nothing if they already are.
std::vector<int32_t> column_order(const Stream& stream, const MatrixView& matrix) {
  const TensorView& index = matrix.group_index;
  if (!index.is_set()) return {};
  std::vector<int32_t> groups(matrix.k());
  if (index.device.is_host()) {
    std::memcpy(groups.data(), index.data, index.size_bytes());
  } else {
    stream.copy_blocking(TensorView::contiguous(groups.data(), index.dtype, index.shape), index);
  }
  std::vector<int32_t> order(groups.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return groups[a] < groups[b]; });
  for (int64_t place = 0; place < std::ssize(order); ++place) {
    if (groups[order[place]] == place / matrix.group_size) continue;
    const int64_t group = std::min<int64_t>(groups[order[place]], place / matrix.group_size);
    fail(ErrorCode::Unsupported, "group_index: expected ", matrix.group_size,
         " columns in each group but the last, got ", std::ranges::count(groups, group),
         " in group ", group);
  }
  if (std::is_sorted(order.begin(), order.end())) order.clear();
  return order;
}

/// On FP8 tensor cores each 64 channels share two block scales: for the even and for the odd ones.
void require_whole_blocks(const std::vector<MatrixView>& matrices, const WeightSpec& spec) {
  const auto refuse = [](const auto&... cause) {
    fail(ErrorCode::Unsupported, "weight: expected ", cause..., "; pack it for bf16 activations");
  };
  for (const MatrixView& matrix : matrices) {
    if (matrix.n() > 1 && scale_grid(matrix).block_rows == 1) {
      refuse("128x128 blocks for e4m3 activations, got blocks of one row");
    }
    if (&matrix != &matrices.back() && matrix.n() % 64 != 0) {
      refuse("a multiple of 64 rows in each joined fp8-block matrix, got ", matrix.n());
    }
  }
  if (spec.gating == Gating::Halves && spec.n % 64 != 0) {
    refuse("a multiple of 32 rows in each half, got ", spec);
  }
}

}  // namespace

void Joined::take_order() {
  spec.act_order = true;
  if (!order.empty()) return;
  order.resize(spec.k);
  std::iota(order.begin(), order.end(), 0);
}

Joined join(const Stream& stream, const std::vector<MatrixView>& matrices,
            const PackOptions& options) {
  require(!matrices.empty() && std::ssize(matrices) <= device::kMaxJoined,
          "matrices: expected 1 to ", device::kMaxJoined, ", got ", matrices.size());
  const auto spec_of = [&](const MatrixView& matrix) {
    require_uploadable(stream, matrix);
    const WeightFormat format = matrix.format;
    const WeightSpec spec{
        format,
        matrix.n(),
        matrix.k(),
        options.activation.value_or(is_plain(format) ? code_dtype(format) : DType::BF16),
        Gating::None,
        has_groups(format) ? std::min(matrix.group_size, matrix.k()) : 0};
    validate(spec);
    return spec;
  };
  const WeightSpec first = spec_of(matrices[0]);
  Joined joined{first, matrices, column_order(stream, matrices[0])};
  WeightSpec& spec = joined.spec;
  for (size_t index = 1; index < matrices.size(); ++index) {
    const WeightSpec next = spec_of(matrices[index]);
    require(next.format == spec.format && next.k == spec.k && next.group_size == spec.group_size,
            "matrices[", index, "]: expected the format, K and groups of ", first, ", got ", next);
    require(column_order(stream, matrices[index]) == joined.order, "matrices[", index,
            "]: expected the group_index of the first, got another");
    spec.n += next.n;
  }
  require(options.gating != Gating::Halves || matrices.size() != 2 || 2 * matrices[0].n() == spec.n,
          "matrices: expected as many gates as partners, got ", matrices[0].n(), " and ",
          matrices.back().n(), " rows");
  spec.gating = options.gating;
  spec.act_order = !joined.order.empty();
  validate(spec);
  if (dequantizer_of(spec).tile.has_block_scales) require_whole_blocks(matrices, spec);
  return joined;
}

std::vector<Joined> join_banks(const Stream& stream,
                               const std::vector<std::vector<MatrixView>>& banks,
                               const PackOptions& options) {
  require(!banks.empty() && !banks[0].empty(), "matrices: expected 1 or more, got none");
  for (const auto& bank : banks) {
    require(bank.size() == banks[0].size(), "banks: expected as many matrices in each, got ",
            banks[0].size(), " and ", bank.size());
  }
  std::vector<Joined> all;
  for (size_t index = 0; index < banks[0].size(); ++index) {
    std::vector<MatrixView> matrices(banks.size());
    std::ranges::transform(banks, matrices.begin(), [&](const auto& bank) { return bank[index]; });
    try {
      all.push_back(join(stream, matrices, options));
    } catch (const Error& error) {
      fail(error.code(), "matrix ", index, " of the bank: ", error.what());
    }
    validate(BankSpec{all[0].spec, std::ssize(banks[0])});
  }
  const bool act_order =
      std::ranges::any_of(all, [](const Joined& one) { return one.spec.act_order; });
  for (Joined& one : all) {
    if (act_order) one.take_order();
    require(one.spec == all[0].spec, "matrix ", &one - all.data(), " of the bank: expected ",
            all[0].spec, " like the first, got ", one.spec);
  }
  return all;
}

}  // namespace sluice
