#include "support/contexts.hpp"
#include "support/expect_error.hpp"
#include "support/vectors.hpp"

namespace sluice::test {
namespace {

using testing::ElementsAre;

using SelectRows = OnEveryContext;
SLUICE_ON_EVERY_CONTEXT(SelectRows);

TEST_P(SelectRows, TakesEachSequencesLastRow) {
  const TensorView starts = device_vector<int>(stream(), {0, 2, 3});
  const TensorView output = stream().allocate(DType::I64, {2, 2});
  SelectRowsPlan(stream(), {DType::I64})
      .execute(stream(),
               {.input = device_vector<int64_t>(stream(), {1, 2, 3, 4, 5, 6}).reshape({3, 2}),
                .indices = starts.slice(0, 1, 3),
                .output = output,
                .index_offset = -1});
  EXPECT_THAT(fetch_vector<int64_t>(stream(), output), ElementsAre(3, 4, 5, 6));
}

TEST_P(SelectRows, AnIndexThatIsNoRowGivesZeros) {
  const SelectRowsPlan plan(stream(), {.dtype = DType::I32, .poll_faults = true});
  const TensorView input = device_vector<int>(stream(), {7, 8});
  const TensorView indices = device_vector<int>(stream(), {-1, 0, 1, -2, INT32_MAX});
  const TensorView output = device_vector(stream(), std::vector(5, 9));
  plan.execute(stream(), {input, indices, output, 1});
  EXPECT_THAT(fetch_vector<int>(stream(), output), ElementsAre(7, 8, 0, 0, 0));
  plan.execute(stream(), {input, indices.reinterpret(DType::U32, {5}), output, 1});
  EXPECT_THAT(fetch_vector<int>(stream(), output), ElementsAre(0, 8, 0, 0, 0));
  EXPECT_THAT(plan.status().take_blocking(), ElementsAre(Fault::RowIndex));
}

TEST_P(SelectRows, MovesExactlyItsBytesAtAnyWidthAndAlignment) {
  Random random(1);
  const SelectRowsPlan plan(stream(), {DType::U8});
  for (int trial = 0; trial < 20; ++trial) {
    const int64_t width = random.pick({1, 15, 16, 48, 1153, 4096});
    const int64_t margin = random.pick({0, 1, 16});
    const int64_t pitch = margin + width + margin;
    const TensorView input =
        generate_bytes({9, pitch}, [&](int64_t) { return random.between(0, 255); });
    std::vector<int> indices(random.pick({1, 40}));
    for (int& index : indices) index = static_cast<int>(random.between(-1, 8));
    const Dims shape{std::ssize(indices), pitch};
    const TensorView output = to_device(stream(), generate_bytes(shape, [](int64_t) { return 1; }));
    plan.execute(stream(),
                 {to_device(stream(), input).slice(1, margin, margin + width),
                  device_vector(stream(), indices), output.slice(1, margin, margin + width)});

    const std::vector<uint8_t> bytes = bytes_of(input);
    const TensorView expected = generate_bytes(shape, [&](int64_t i) {
      if (i % pitch < margin || i % pitch >= margin + width) return 1;
      return indices[i / pitch] == -1 ? 0 : bytes[indices[i / pitch] * pitch + i % pitch];
    });
    EXPECT_TRUE(bytes_of(to_host(stream(), output)) == bytes_of(expected))
        << width << " " << margin;
  }
}

TEST_P(SelectRows, RefusesWhatBreaksItsContract) {
  const auto refused = [](const char* text) {
    return fails_with(ErrorCode::InvalidArgument, text);
  };
  EXPECT_THAT([&] { SelectRowsPlan(stream(), {DType::E2M1}); }, refused("whole bytes, got e2m1"));
  const SelectRowsPlan plan(stream(), {});
  const TensorView rows = stream().allocate(DType::BF16, {2, 8});
  const TensorView two = device_vector<int>(stream(), {0, 1});
  const auto run = [&](const SelectRowsOperands& operands) {
    return [=, this] { plan.execute(stream(), operands); };
  };
  EXPECT_THAT(run({two, two, rows}), refused("input: expected bf16[n, k] or bf16[n], got i32[2]"));
  EXPECT_THAT(run({rows, two.reinterpret(DType::F32, {2}), rows}),
              refused("indices: expected i32, u32 or i64[picks], got f32[2]"));
  EXPECT_THAT(run({rows, two.slice(0, 0, 1), rows}), refused("output: expected bf16[1, 8]"));
  EXPECT_THAT(run({rows, two, rows}), refused("overlaps input"));
}

}  // namespace
}  // namespace sluice::test
