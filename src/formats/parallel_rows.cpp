#include <omp.h>

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

#include "formats/host_matrix.hpp"

namespace sluice {

// Not an OpenMP loop: its threads spin between loops, while a conversion writes to disk, and on a
// busy machine that makes it slower than one thread.
void parallel_rows(int64_t n, int64_t k, const std::function<void(int64_t, int64_t)>& visit) {
  constexpr int64_t kValuesPerRange = 1 << 15;
  constexpr int64_t kLeastValuesPerThread = 1 << 17;
  if (n == 0 || k == 0) return;

  const int64_t step = ceil_div(kValuesPerRange, k);
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t begin = next.fetch_add(step); begin < n; begin = next.fetch_add(step)) {
      visit(begin, std::min(begin + step, n));
    }
  };
  const int64_t threads = std::min<int64_t>(n * k / kLeastValuesPerThread, omp_get_max_threads());
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  for (int64_t i = 1; i < threads; ++i) {
    try {
      helpers.emplace_back(work);
    } catch (const std::system_error&) {
      break;  // The threads that did start take all the work.
    }
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace sluice
