#include "collectives/reference.hpp"

#include <cmath>
#include <cstring>
#include <vector>

#include "sluice/formats/numbers.hpp"

namespace sluice::collectives {
namespace {

using Bytes = std::vector<std::byte>;

template <class T>
T combine(Reduction reduction, T first, T second) {
  if constexpr (std::is_integral_v<T>) {
    using Wrapping = std::make_unsigned_t<T>;
    if (reduction == Reduction::Sum) return static_cast<Wrapping>(first) + second;
    return reduction == Reduction::Max ? std::max(first, second) : std::min(first, second);
  } else {
    if (reduction == Reduction::Sum) return first + second;
    return reduction == Reduction::Max ? std::fmax(first, second) : std::fmin(first, second);
  }
}

/// T is the inputs' own integer type, or double.
template <class T>
Bytes reduce_as(std::span<const Collective> by_rank) {
  const TensorView& like = by_rank[0].input;
  const auto read = [&](const Collective& call) {
    std::vector<T> values(like.size());
    if constexpr (std::is_integral_v<T>) {
      std::memcpy(values.data(), call.input.data, like.size_bytes());
    } else {
      decode(like.dtype, call.input.data, values);
    }
    return values;
  };
  std::vector<T> total = read(by_rank[0]);
  for (const Collective& call : by_rank.subspan(1)) {
    std::ranges::transform(total, read(call), total.begin(), [&](T first, T second) {
      return combine(call.reduction, first, second);
    });
  }
  Bytes result(like.size_bytes());
  if constexpr (std::is_integral_v<T>) {
    std::memcpy(result.data(), total.data(), result.size());
  } else {
    encode(like.dtype, total, result.data());
  }
  return result;
}

Bytes reduce(std::span<const Collective> by_rank) {
  switch (by_rank[0].input.dtype) {
    case DType::I32: return reduce_as<int32_t>(by_rank);
    case DType::I64: return reduce_as<int64_t>(by_rank);
    default: return reduce_as<double>(by_rank);
  }
}

/// Part 0 of every rank's input, then part 1 of every one, and so on.
Bytes interleave(std::span<const Collective> by_rank, int64_t parts) {
  const int64_t bytes = by_rank[0].input.size_bytes() / parts;
  Bytes result;
  for (int64_t part = 0; part < parts; ++part) {
    for (const Collective& call : by_rank) {
      const std::byte* first = static_cast<const std::byte*>(call.input.data) + part * bytes;
      result.insert(result.end(), first, first + bytes);
    }
  }
  return result;
}

}  // namespace

void run_reference(std::span<const Collective> by_rank) {
  const Pattern pattern = by_rank[0].pattern;
  const bool scatters = pattern == Pattern::ReduceScatter || pattern == Pattern::AllToAll;
  const Bytes all = by_rank[0].reduces() ? reduce(by_rank)
                                         : interleave(by_rank, scatters ? std::ssize(by_rank) : 1);
  for (size_t rank = 0; rank < by_rank.size(); ++rank) {
    const TensorView& output = by_rank[rank].output;
    const int64_t bytes = output.size_bytes();
    std::memcpy(output.data, all.data() + (scatters ? rank * bytes : 0), bytes);
  }
}

}  // namespace sluice::collectives
