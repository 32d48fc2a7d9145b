#include <cstring>
#include <numeric>

#include "runtime/support/foreign.hpp"
#include "runtime/support/targets.hpp"
#include "runtime/upload.hpp"
#include "support/host_tensors.hpp"

namespace sluice::test {
namespace {

SLUICE_ON_ALL(Memory);
SLUICE_ON_CUDA(CudaMemory);

constexpr int64_t kLarge = 64 << 20;

TEST_P(Memory, NoElementsIsAValidEmptyBuffer) {
  const auto empty = stream().allocate<int>(0);
  EXPECT_EQ(empty.size(), 0);
  EXPECT_TRUE(empty.view().is_set());
  stream().fill(empty, 1);
  stream().copy(empty, empty.slice(0, 0));
  EXPECT_EQ(download(stream(), empty), Ints{});
  EXPECT_TRUE(context().allocate_pinned(DType::I32, {0}).wait_for<int>().empty());
}

TEST_P(Memory, ImpossibleSizesAreRefusedAndTheStreamGoesOn) {
  EXPECT_THAT([&] { (void)stream().allocate<int>(-1); }, fails_with(kInvalidArgument, "negative"));
  EXPECT_THAT([&] { (void)stream().allocate<int>(int64_t{1} << 62); },
              fails_with(kInvalidArgument, "overflows"));
  EXPECT_THAT([&] { (void)stream().allocate<int>(int64_t{1} << 50); },
              fails_with(ErrorCode::OutOfMemory, "ask for less"));
  EXPECT_EQ(download(stream(), upload(stream(), {1})), Ints{1});
}

TEST_P(Memory, SlicesShareMemoryAndOutliveTheirBuffer) {
  const auto buffer = upload(stream(), {0, 1, 2, 3});
  stream().copy(buffer.slice(0, 2), buffer.slice(2, 4));
  EXPECT_EQ(download(stream(), buffer), (Ints{2, 3, 2, 3}));
  const auto tail = upload(stream(), {5, 6, 7}).slice(1, 3);
  const auto next = upload(stream(), {0, 0, 0});
  EXPECT_EQ(download(stream(), tail), (Ints{6, 7}));
}

TEST_P(Memory, CopiesMoveStridedRows) {
  const TensorView matrix = upload(stream(), {0, 1, 2, 3, 4, 5, 6, 7}).view().reshape({2, 4});
  stream().copy(matrix.slice(1, 0, 2), matrix.slice(1, 2, 4));
  EXPECT_EQ(download(stream(), matrix.slice(1, 1, 3)), (Ints{3, 2, 7, 6}));
}

TEST_P(Memory, BadCopiesWriteNothing) {
  const auto buffer = upload(stream(), {1, 2, 3, 4});
  const auto copy = [&](const TensorView& to, const TensorView& from) {
    return [this, to, from] { stream().copy_blocking(to, from); };
  };
  const Ints constant{0, 0, 0, 0};
  EXPECT_THAT(copy(buffer.slice(0, 3), host_view(constant)),
              fails_with(kInvalidArgument, "expected i32[4] like the source, got i32[3]"));
  EXPECT_THAT(copy(buffer.reinterpret<float>(), host_view(constant)),
              fails_with(kInvalidArgument, "got f32[4]"));
  EXPECT_THAT(copy(buffer.slice(0, 3), buffer.slice(1, 4)),
              fails_with(kInvalidArgument, "overlaps"));
  EXPECT_THAT(copy(host_view(constant), buffer), fails_with(kInvalidArgument, "read-only"));
  EXPECT_EQ(download(stream(), buffer), (Ints{1, 2, 3, 4}));
}

TEST_P(Memory, FillSetsElementsOfEveryWidthAndNoOthers) {
  const std::vector<std::tuple<DType, double, std::vector<uint8_t>>> cases{
      {DType::E4M3, 1, {0x38}},
      {DType::BF16, -1.5, {0xC0, 0xBF}},
      {DType::I16, -2, {0xFE, 0xFF}},
      {DType::F32, 1, {0, 0, 0x80, 0x3F}},
      {DType::U32, 4294967295, {0xFF, 0xFF, 0xFF, 0xFF}},
      {DType::F64, 1, {0, 0, 0, 0, 0, 0, 0xF0, 0x3F}},
      {DType::I64, -3, {0xFD, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF}},
  };
  for (const auto& [dtype, value, element] : cases) {
    const TensorView matrix = stream().allocate(dtype, {4, 5});
    stream().fill_bytes(matrix, 0x11);
    stream().fill(matrix.slice(0, 0, 1), value);
    stream().fill(matrix.slice(0, 2, 4).slice(1, 1, 4), value);
    std::vector<uint8_t> expected(20 * element.size(), 0x11);
    for (const int index : {0, 1, 2, 3, 4, 11, 12, 13, 16, 17, 18}) {
      std::ranges::copy(element, &expected[index * element.size()]);
    }
    EXPECT_EQ(bytes_of(to_host(stream(), matrix)), expected) << dtype;
  }
}

TEST_P(Memory, FillRefusesWhatTheTypeCannotHold) {
  for (const auto& [dtype, value] : {std::pair{DType::U8, 256.0},
                                     {DType::U32, -1},
                                     {DType::I32, 0.5},
                                     {DType::I32, NAN},
                                     {DType::Bool, 2},
                                     {DType::I64, 0x1p53}}) {
    const auto fill = [&, type = dtype, number = value] {
      stream().fill(stream().allocate(type, {2}), number);
    };
    EXPECT_THAT(fill, fails_with(kInvalidArgument, "value: expected an integer from"));
  }
  const TensorView codes = stream().allocate(DType::E2M1, {4});
  stream().fill(codes, 1.5);
  EXPECT_THAT([&] { stream().fill(codes.slice(0, 0, 3), 0); },
              fails_with(kInvalidArgument, "whole bytes"));
  EXPECT_THAT(bytes_of(to_host(stream(), codes)), testing::ElementsAre(0x33, 0x33));
}

TEST_P(Memory, APinnedViewWaitsForCopiesInBothDirections) {
  const PinnedBuffer pinned = context().allocate_pinned(DType::I32, {2});
  const auto buffer = stream().allocate<int>(2);
  std::ranges::fill(pinned.wait_for<int>(), 1);
  stall(stream());
  stream().copy(buffer, pinned);
  std::ranges::fill(pinned.wait_for<int>(), 2);
  stall(stream());
  stream().copy(pinned, buffer);
  EXPECT_THAT(pinned.wait_for<int>(), testing::ElementsAre(1, 1));
  EXPECT_THAT([&] { (void)pinned.wait_for<float>(); }, fails_with(kInvalidArgument, "f32"));
}

TEST_P(Memory, APinnedBufferMayBeDroppedWithACopyInFlight) {
  const auto buffer = stream().allocate<int>(2);
  {
    const PinnedBuffer pinned = context().allocate_pinned(DType::I32, {2});
    std::ranges::fill(pinned.wait_for<int>(), 9);
    stall(stream());
    stream().copy(buffer, pinned);
  }
  std::ranges::fill(context().allocate_pinned(DType::I32, {2}).wait_for<int>(), 0);
  EXPECT_EQ(download(stream(), buffer), (Ints{9, 9}));
}

TEST_P(Memory, ABufferInUseOnASecondStreamIsNotReused) {
  const Stream other = context().create_stream();
  const auto result = other.allocate<int>(2);
  {
    const auto source = upload(stream(), {1, 2});
    stall(other);
    other.copy(result, source);
  }
  const auto next = upload(stream(), {8, 8});
  EXPECT_EQ(download(other, result), (Ints{1, 2}));
  EXPECT_EQ(settled_bytes(), 16);
}

TEST_P(Memory, ASecondStreamWaitsUntilANewBufferIsItsOwn) {
  const Stream other = context().create_stream();
  {
    const auto earlier = stream().allocate<int>(2);
    stall(stream());
    stream().fill(earlier, 1);
  }
  const auto buffer = stream().allocate<int>(2);
  other.fill(buffer, 2);
  other.synchronize();
  EXPECT_EQ(download(stream(), buffer), (Ints{2, 2}));
}

TEST_P(Memory, APoolCountsItsBuffersAndOutlivesItsHandle) {
  TensorView kept;
  {
    const MemoryPool pool = context().create_memory_pool();
    kept = stream().allocate(DType::I32, {256}, pool);
    (void)stream().allocate(DType::U8, {4096}, pool);
    EXPECT_EQ(settled_bytes(), 0);
    const PoolStatistics statistics = pool.statistics();
    EXPECT_EQ(statistics.used_bytes, 1024);
    EXPECT_EQ(statistics.peak_used_bytes, 5120);
    EXPECT_GE(statistics.reserved_bytes, 1024);
    EXPECT_THAT([&] { pool.trim(-1); }, fails_with(kInvalidArgument, "keep_bytes"));
  }
  stream().fill(kept, 3);
  EXPECT_EQ(download(stream(), kept), Ints(256, 3));
}

TEST_P(Memory, UploadsCrossStagingSlotsWithStridedRows) {
  may_leak = true;
  constexpr int64_t kRows = 4500;
  const TensorView whole = host_tensor(DType::I32, {kRows, 4096});
  std::iota(static_cast<int*>(whole.data), static_cast<int*>(whole.data) + whole.size(), 0);
  const TensorView bytes = whole.reinterpret(DType::U8, {kRows, 16384});
  for (const TensorView& source : {bytes, bytes.slice(1, 3, 16000)}) {
    const TensorView copy = to_host(stream(), upload_rows(stream(), source));
    int64_t wrong_rows = 0;
    for (int64_t row = 0; row < kRows; ++row) {
      wrong_rows += std::memcmp(copy.slice(0, row, row + 1).data,
                                source.slice(0, row, row + 1).data, source.shape[1]) != 0;
    }
    EXPECT_EQ(wrong_rows, 0);
  }
}

TEST_P(CudaMemory, APoolKeepsMemoryUntilTrimmedOrOverItsThreshold) {
  const MemoryPool pool = context().create_memory_pool();
  const auto reserved_after_use = [&] {
    (void)stream().allocate(DType::U8, {kLarge}, pool);
    stream().synchronize();
    return pool.statistics().reserved_bytes;
  };
  EXPECT_GE(reserved_after_use(), kLarge);
  pool.trim();
  EXPECT_EQ(pool.statistics().reserved_bytes, 0);
  pool.set_release_threshold(0);
  EXPECT_EQ(reserved_after_use(), 0);
}

TEST_P(CudaMemory, RunningOutWaitsForReleasesBeforeItFails) {
  const MemoryPool pool = context().create_memory_pool();
  const Stream other = context().create_stream();
  const int64_t most = context().free_memory_bytes() / 10 * 6;
  {
    const TensorView first = stream().allocate(DType::U8, {most}, pool);
    EXPECT_THAT([&] { (void)stream().allocate(DType::U8, {most}, pool); },
                fails_with(ErrorCode::OutOfMemory, "drop buffers"));
    stall(other);
    other.fill_bytes(first.slice(0, 0, 1), 1);
  }
  EXPECT_EQ(stream().allocate(DType::U8, {most}, pool).size(), most);
}

TEST_P(CudaMemory, OnlyABlockingCopyTakesPageableMemory) {
  Ints values{1};
  EXPECT_THAT([&] { stream().copy(stream().allocate<int>(1), host_view(values)); },
              fails_with(kInvalidArgument, "source: expected device or pinned memory"));
}

TEST_P(CudaMemory, ForeignMemoryIsCheckedAgainstItsAllocation) {
  const auto buffer = upload(stream(), Ints(1024, 6));
  EXPECT_EQ(download(stream(), context().wrap_memory(buffer.data() + 1022, DType::I32, {2})),
            (Ints{6, 6}));
  EXPECT_THAT([&] { (void)context().wrap_memory(buffer.data() + 1022, DType::I32, {3}); },
              fails_with(kInvalidArgument, "expected 12 bytes"));
  int on_host = 0;
  EXPECT_THAT([&] { (void)context().wrap_memory(&on_host, DType::I32, {1}); },
              fails_with(ErrorCode::ContextMismatch, "got it on host"));
  EXPECT_THAT([&] { (void)context().wrap_memory(nullptr, DType::I32, {1}); },
              fails_with(kInvalidArgument, "null"));
}

// It stands for Python's owners, which take a lock that another caller of Sluice may hold.
TEST_P(CudaMemory, AForeignOwnerIsHeldUntilWorkEndsAndMayCallBackIn) {
  const auto buffer = stream().allocate<int>(1);
  int releases = 0;
  const auto reenter = [&] {
    ++releases;
    EXPECT_EQ(download(stream(), as_foreign(upload(stream(), {3}), [] {})), Ints{3});
  };
  stall(stream());
  stream().fill(as_foreign(buffer, reenter), 1);
  (void)stream().allocate<int>(1);
  EXPECT_EQ(releases, 0);
  stream().record().synchronize();
  EXPECT_EQ(releases, 1);
}

TEST(ForeignOwners, ABacklogDoesNotMakeLaterCallsSlower) {
  const FakeDriver driver;
  const Stream stream = driver.context().create_stream();
  const TensorView view = as_foreign(stream.allocate<int>(1), [] {});
  const auto calls_for_one_fill = [&] {
    const int64_t before = driver.call_count();
    stream.fill(view, 1);
    return driver.call_count() - before;
  };
  calls_for_one_fill();
  const int64_t early = calls_for_one_fill();
  for (int i = 0; i < 100; ++i) calls_for_one_fill();
  EXPECT_EQ(calls_for_one_fill(), early);
}

}  // namespace
}  // namespace sluice::test
