#include "sluice/formats/shard.hpp"

#include "core/sizes.hpp"

namespace sluice {
namespace {

MatrixView cut(const MatrixView& matrix, int64_t count, const Shard& shard,
               MatrixView (*slice)(const MatrixView&, int64_t, int64_t)) {
  const Range own = shard_range(count, shard);
  try {
    // Every rank refuses alike, so that none is left waiting for another.
    for (Shard other{0, shard.ranks, shard.multiple}; other.rank < shard.ranks; ++other.rank) {
      const Range range = shard_range(count, other);
      slice(matrix, range.begin, range.end);
    }
    return slice(matrix, own.begin, own.end);
  } catch (const Error& error) {
    fail(error.code(), "shard: ", shard.ranks, " ranks with a multiple of ", shard.multiple,
         " do not suit the matrix (", error.what(), ")");
  }
}

}  // namespace

Range shard_range(int64_t count, const Shard& shard) {
  const auto [rank, ranks, multiple] = shard;
  require(ranks >= 1, "ranks: expected at least 1, got ", ranks);
  require(rank >= 0 && rank < ranks, "rank: expected 0 to ", ranks - 1, ", got ", rank);
  require(multiple >= 1, "multiple: expected at least 1, got ", multiple);
  require(count >= 1, "count: expected at least 1, got ", count);
  const int64_t units = ceil_div(count, multiple);
  require(units >= ranks, "ranks: expected at most ", units, " to share ", count,
          " in multiples of ", multiple, ", got ", ranks);
  const auto start = [&](int64_t of_rank) {
    const int64_t unit = of_rank * (units / shard.ranks) + std::min(of_rank, units % shard.ranks);
    return unit < units ? unit * shard.multiple : count;
  };
  return {start(rank), start(rank + 1)};
}

MatrixView shard_rows(const MatrixView& matrix, const Shard& shard) {
  validate(matrix);
  return cut(matrix, matrix.n(), shard, slice_rows);
}

MatrixView shard_columns(const MatrixView& matrix, const Shard& shard) {
  validate(matrix);
  return cut(matrix, matrix.k(), shard, slice_columns);
}

std::vector<MatrixView> shard_experts(const Checkpoint& checkpoint, std::string_view bank,
                                      const Shard& shard) {
  const Range own = shard_range(checkpoint.bank_info(bank).experts, shard);
  std::vector<MatrixView> experts;
  for (int64_t index = own.begin; index < own.end; ++index) {
    experts.push_back(checkpoint.expert(bank, index));
  }
  return experts;
}

}  // namespace sluice
