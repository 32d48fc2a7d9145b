// Our declarations of NCCL against its own header, where that is installed.

#include "collectives/nccl_api.hpp"

#include <gtest/gtest.h>

#if __has_include(<nccl.h>) && __has_include(<crt/host_defines.h>)
#include <nccl.h>

namespace sluice::nccl {
namespace {

TEST(NcclApi, AgreesWithItsHeader) {
  EXPECT_EQ(sizeof(UniqueId), sizeof(ncclUniqueId));
  const std::array<int, 12> theirs = {
      ncclSuccess, ncclInvalidArgument, ncclInvalidUsage, ncclSum,     ncclMax,     ncclMin,
      ncclUint8,   ncclInt32,           ncclInt64,        ncclFloat16, ncclFloat32, ncclBfloat16};
  EXPECT_EQ(theirs, (std::array{kSuccess, kInvalidArgument, kInvalidUsage, kSum, kMax, kMin, kU8,
                                kI32, kI64, kF16, kF32, kBF16}));
}

}  // namespace
}  // namespace sluice::nccl
#else
TEST(NcclApi, AgreesWithItsHeader) { GTEST_SKIP() << "this test needs NCCL's header"; }
#endif
