#include "attention/kernels/page_size.cuh"

#include <gtest/gtest.h>

#include "support/host_tensors.hpp"
#include "support/settings.hpp"

namespace sluice::page_size_test {
namespace {

using device::attention::PageSize;

TEST(PageSize, DividesEverySlotExactlyAndKeepsLargerOnesOutside) {
  test::Random random(test::first_seed());
  std::vector<uint32_t> sizes{1, 2, 8, 16, 48, 80, 528, 1056, (1 << 27) - 16, 1 << 27};
  for (int i = 0; i < 200; ++i) sizes.push_back(16 * random.between(1, 1 << random.between(1, 23)));
  for (const uint32_t keys : sizes) {
    const PageSize size = PageSize::of(keys);
    // A reciprocal goes wrong first at the end of the last pages.
    const uint32_t last_start = INT32_MAX / keys * keys;
    for (const uint32_t slot :
         {0U, keys - 1, keys, last_start - 1, last_start, uint32_t{INT32_MAX}}) {
      EXPECT_EQ(size.page_of(slot), slot / keys) << slot << " in pages of " << keys;
      EXPECT_EQ(size.place_of(slot), slot % keys) << slot << " in pages of " << keys;
    }
    for (const uint32_t slot : {1U << 31, UINT32_MAX}) EXPECT_GE(size.page_of(slot), slot / keys);
  }
}

}  // namespace
}  // namespace sluice::page_size_test
