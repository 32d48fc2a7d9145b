#pragma once

#include <cstdint>
#include <functional>

namespace sluice {

/// Calls `visit(begin, end)` for ranges that cover the rows of an [n, k] matrix, on as many threads
/// as pay off and OMP_NUM_THREADS allows. `visit` must not throw.
void parallel_rows(int64_t n, int64_t k, const std::function<void(int64_t, int64_t)>& visit);

}  // namespace sluice
