// IndexedPlan and VariablePlan.

#include <algorithm>

#include "formats/host_matrix.hpp"
#include "ops/bank_fixture.hpp"
#include "ops/grouped/bank_gemm.hpp"
#include "support/cards.hpp"
#include "support/expect_error.hpp"

namespace sluice::test {
namespace {

using enum WeightFormat;
using testing::ElementsAre;
using testing::IsEmpty;

struct Layout {
  Ints indices;
  Ints rows;
  Ints offsets;
  int32_t capacity = 0;

  void add(int32_t index, int32_t count, int32_t gap = 0) {
    indices.insert(indices.begin(), index);  // So groups come in the other order than their rows.
    rows.insert(rows.begin(), count);
    offsets.insert(offsets.begin(), capacity + gap);
    capacity += gap + count;
  }

  [[nodiscard]] RowGroups on(const Stream& stream) const {
    return {to_device(stream, host_view(indices)), to_device(stream, host_view(rows)),
            to_device(stream, host_view(offsets))};
  }

  [[nodiscard]] std::vector<ExpectedGroup> expected() const {
    std::vector<ExpectedGroup> groups;
    for (size_t i = 0; i < indices.size(); ++i) {
      if (indices[i] >= 0)
        groups.push_back({indices[i], offsets[i], count_from(offsets[i], rows[i])});
    }
    return groups;
  }
};

/// With empty groups, gaps, shared matrices and the index -1.
Layout random_layout(Random& random, int groups, int matrices, int most_rows) {
  Layout layout;
  layout.add(0, most_rows);
  while (std::ssize(layout.rows) < groups) {
    layout.add(static_cast<int32_t>(random.between(-1, matrices - 1)),
               static_cast<int32_t>(random.between(0, 3) == 0 ? 0 : random.between(1, most_rows)),
               random.pick({0, 0, 1, 5}));
  }
  return layout;
}

LinearResult random_input(Random& random, const TestBank& bank, int64_t rows) {
  LinearResult source{.weights = bank.matrices};
  add_input(random, source, bank.activation, rows);
  return source;
}

class Grouped : public OnEveryPath {
 protected:
  [[nodiscard]] VariablePlan variable_plan(const PackedBank& bank, const Layout& layout) const {
    return {stream(),
            {.bank = bank.spec(),
             .max_groups = std::ssize(layout.rows),
             .max_group_rows = std::ranges::max(layout.rows),
             .max_rows = layout.capacity,
             .portable = GetParam().portable}};
  }

  void expect_variable(const TestBank& bank, const LinearResult& source,
                       const Layout& layout) const {
    const GroupedOperands operands = grouped_operands(stream(), bank, source, layout.capacity);
    const VariablePlan plan = variable_plan(operands.bank, layout);
    plan.execute(stream(), layout.on(stream()), operands);
    expect_groups(stream(), bank, source, operands.output, layout.expected());
    EXPECT_THAT(plan.status().take_blocking(), IsEmpty());
  }
};
SLUICE_ON_EVERY_PATH(Grouped);

class GroupedFormats : public Grouped {};
SLUICE_ON_EVERY_PAIRING(GroupedFormats);

TEST_P(GroupedFormats, ShortGroupsAreRightAloneAndInPairs) {
  Random random(1);
  const Pairing pairing = GetParam().pairing;
  const int64_t k = is_microscaled(pairing.format) ? 416 : 424;
  const Layout layout = random_layout(random, 70, 5, 11);
  const TestBank gate = random_bank(random, pairing, 5, 203, k);
  TestBank up = random_bank(random, pairing, 5, 203, k);
  up.bias = up.alphas = {};
  const LinearResult gate_input = random_input(random, gate, layout.capacity);
  const LinearResult up_input = random_input(random, up, layout.capacity);
  expect_variable(gate, gate_input, layout);

  const GroupedOperands first = grouped_operands(stream(), gate, gate_input, layout.capacity);
  const GroupedOperands second = grouped_operands(stream(), up, up_input, layout.capacity);
  variable_plan(first.bank, layout).execute_pair(stream(), layout.on(stream()), first, second);
  expect_groups(stream(), gate, gate_input, first.output, layout.expected());
  expect_groups(stream(), up, up_input, second.output, layout.expected());
}

TEST_P(Grouped, TallGatedGroupsAreRight) {
  Random random(2);
  for (const Pairing pairing : {kNvfp4,
                                {BF16, DType::BF16},
                                {FP8Block, DType::E4M3},
                                {FP8, DType::E4M3},
                                {NVFP4, DType::E2M1}}) {
    const Layout layout = random_layout(random, 9, 3, 300);
    const TestBank bank = random_bank(random, pairing, 3, 320, 160, Gating::Halves);
    expect_variable(bank, random_input(random, bank, layout.capacity), layout);
  }
}

// Of these, Hopper stages all but bf16's output in shared memory.
TEST_P(Grouped, StagedAndDirectOutputIsRightAtEveryAlignment) {
  constexpr int kN = 2883;
  const int k = GetParam().device.is_host() ? 32 : 512;
  Random random(12);
  Layout layout;
  for (const int rows : {260, 0, 37, 3}) layout.add(rows % 3, rows, rows % 2);
  for (const Pairing pairing :
       {Pairing{MXFP4, DType::F16}, {BF16, DType::BF16}, {FP8Block, DType::E4M3}}) {
    const TestBank bank = random_bank(random, pairing, 3, kN, k);
    if (pairing.format == MXFP4) row_start(bank.matrices[0].scales, 77)[0] = 1;
    const LinearResult source = random_input(random, bank, layout.capacity);
    GroupedOperands operands = grouped_operands(stream(), bank, source, layout.capacity);
    const VariablePlan plan(stream(), {.bank = operands.bank.spec(),
                                       .max_groups = 24,
                                       .max_group_rows = 260,
                                       .max_rows = 2400,
                                       .portable = GetParam().portable});
    const BankGemm on_hopper({.linear = {.weight = operands.bank.spec().weight, .max_rows = 260},
                              .load = {24, 100, false}},
                             kHopper, nullptr);
    if (!GetParam().device.is_host()) {
      EXPECT_EQ(on_hopper.tiling().stages_output, pairing.format != BF16);
    }
    for (const int64_t stride : {kN, kN + 5}) {
      const TensorView frame = stream().allocate(operands.output.dtype, {layout.capacity, stride});
      stream().fill_bytes(frame, 0xFF);
      operands.output = frame.slice(1, 0, kN);
      plan.execute(stream(), layout.on(stream()), operands);
      expect_groups(stream(), bank, source, operands.output, layout.expected());
      stream().fill_bytes(operands.output, 0xFF);
      expect_groups(stream(), bank, source, frame, {});
    }
  }
}

TEST_P(Grouped, IndexedGroupsTakeTheirOwnRowsABroadcastOrGatheredOnes) {
  Random random(3);
  const std::vector<int64_t> indices{2, 0, -1, 2, 1, 3};
  for (const Pairing pairing : {kNvfp4, {FP8Block, DType::E4M3}, {FP8, DType::E4M3}}) {
    const TestBank bank = random_bank(random, pairing, 4, 144, 288);
    for (const IndexedInput form :
         {IndexedInput::PerGroup, IndexedInput::Broadcast, IndexedInput::Gathered}) {
      const int top_k = form == IndexedInput::Gathered ? 3 : 1;
      const IndexedPlan plan(
          stream(), {bank.pack(stream()).spec(), 6, 5, form, top_k, {}, {}, GetParam().portable});
      for (const int height : {1, 5}) {
        const int inputs = form == IndexedInput::Broadcast ? height : 6 * height / top_k;
        const LinearResult source = random_input(random, bank, inputs);
        const GroupedOperands operands = grouped_operands(stream(), bank, source, 6 * height);
        plan.execute(stream(), to_device(stream(), host_view(indices).reshape({2, 3})), operands);
        std::vector<ExpectedGroup> groups;
        for (const int group : {0, 1, 3, 4, 5}) {
          groups.push_back({static_cast<int32_t>(indices[group]), group * height,
                            count_from(group * height, height)});
          for (int32_t& row : groups.back().sources)
            row = form == IndexedInput::Broadcast ? row % height : row / top_k;
        }
        expect_groups(stream(), bank, source, operands.output, groups);
      }
      EXPECT_THAT(plan.status().take_blocking(), IsEmpty());
    }
  }
}

TEST_P(Grouped, SwizzledScalesStartWhereEachGroupSays) {
  Random random(4);
  for (const Pairing pairing : {Pairing{NVFP4, DType::E2M1}, {MXFP8, DType::E4M3}}) {
    const TestBank bank = random_bank(random, pairing, 5, 203, 416);
    Layout layout;
    for (const int rows : {3, 0, 7, 2}) layout.add(rows % 5, rows, 1);
    const Ints scale_offsets{384, 125, 9999, 0};
    const LinearResult source = random_input(random, bank, layout.capacity);
    const TensorView& plain = source.quantized_input.scales;
    const ScaleGrid grid{.columns = plain.shape[1], .swizzled = true};
    const TensorView swizzled =
        generate_bytes(swizzled_shape(512, grid.columns), [](int64_t) { return 0xFF; });
    for (size_t group = 0; group < scale_offsets.size(); ++group) {
      for (int64_t i = 0; i < layout.rows[group] * grid.columns; ++i) {
        static_cast<uint8_t*>(
            swizzled.data)[grid.offset(scale_offsets[group] + i / grid.columns, i % grid.columns)] =
            row_start(plain, layout.offsets[group])[i];
      }
    }
    GroupedOperands operands = grouped_operands(stream(), bank, source, layout.capacity);
    operands.quantized_input.scales = to_device(stream(), swizzled);
    operands.quantized_input.scale_layout = ScaleLayout::Swizzled;
    RowGroups groups = layout.on(stream());
    groups.scale_offsets = to_device(stream(), host_view(scale_offsets));
    const VariablePlan plan = variable_plan(operands.bank, layout);
    plan.execute(stream(), groups, operands);
    expect_groups(stream(), bank, source, operands.output, layout.expected());
    EXPECT_THAT(plan.status().take_blocking(), IsEmpty());

    stream().fill(groups.scale_offsets.slice(0, 0, 1), 511);
    plan.execute(stream(), groups, operands);
    EXPECT_THAT(plan.status().take_blocking(), ElementsAre(Fault::RowOffset));
  }
}

TEST_P(Grouped, ABadGroupIsSkippedAndReported) {
  Random random(5);
  const TestBank bank = random_bank(random, kNvfp4, 5, 203, 416);
  Layout good;
  for (const int rows : {4, 8, 3}) good.add(rows % 5, rows);
  const LinearResult source = random_input(random, bank, good.capacity);
  const VariablePlan plan = variable_plan(bank.pack(stream()), good);
  constexpr int32_t kHuge = std::numeric_limits<int32_t>::max();
  const std::vector<std::tuple<Ints Layout::*, int32_t, Fault>> faults{
      {&Layout::indices, 5, Fault::MatrixIndex}, {&Layout::indices, -2, Fault::MatrixIndex},
      {&Layout::rows, 9, Fault::RowCount},       {&Layout::rows, -1, Fault::RowCount},
      {&Layout::rows, kHuge, Fault::RowCount},   {&Layout::offsets, 8, Fault::RowOffset},
      {&Layout::offsets, -1, Fault::RowOffset},  {&Layout::offsets, kHuge, Fault::RowOffset}};
  for (const auto& [array, value, fault] : faults) {
    Layout bad = good;
    (bad.*array)[1] = value;
    const GroupedOperands operands = grouped_operands(stream(), bank, source, good.capacity);
    plan.execute(stream(), bad.on(stream()), operands);
    EXPECT_THAT(plan.status().take_blocking(), ElementsAre(fault)) << value;
    expect_groups(stream(), bank, source, operands.output,
                  {good.expected()[0], good.expected()[2]});
  }
  EXPECT_NO_THROW(plan.status().check_blocking());

  RowGroups wide = good.on(stream());
  wide.indices = to_device(stream(), host_view(std::vector<int64_t>{0, int64_t{1} << 32, 0}));
  plan.execute(stream(), wide, grouped_operands(stream(), bank, source, good.capacity));
  EXPECT_THAT([&] { plan.status().check_blocking(); },
              fails_with(ErrorCode::InvalidArgument, "a matrix index"));
}

TEST_P(Grouped, NanBesideAGroupDoesNotReachIt) {
  Random random(6);
  for (const Pairing pairing : {Pairing{BF16, DType::BF16}, {MXFP8, DType::BF16}}) {
    const TestBank bank = random_bank(random, pairing, 3, 203, 416);
    std::memset(bank.matrices[1].codes.data, 0xFF, bank.matrices[1].codes.size_bytes());
    Layout layout;
    layout.add(0, 3, 2);
    layout.add(1, 0, 4);
    layout.add(-1, 4);
    layout.add(2, 5, 1);
    const LinearResult source = random_input(random, bank, layout.capacity);
    for (const auto& [first, end] : {std::pair{0, 2}, {5, 14}}) {
      std::memset(row_start(source.input, first), 0xFF,
                  source.input.slice(0, first, end).size_bytes());
    }
    expect_variable(bank, source, layout);
  }
}

TEST_P(Grouped, EachMatrixKeepsItsOwnActOrder) {
  Random random(7);
  TestBank bank = random_bank(random, {INT4, DType::BF16}, 3, 72, 384);
  for (const int matrix : {0, 2}) {
    Ints groups(384);
    for (int k = 0; k < 384; ++k) groups[k] = (k / (matrix + 2) + matrix) % 3;
    bank.matrices[matrix].group_index = to_host(Context::host().create_stream(), host_view(groups));
  }
  const Layout layout = random_layout(random, 12, 3, 9);
  expect_variable(bank, random_input(random, bank, layout.capacity), layout);
}

TEST_P(Grouped, ScalesFarApartInOneChannelStayExact) {
  Random random(8);
  for (const Pairing pairing : {Pairing{MXFP4, DType::F16}, {MXFP8, DType::E4M3}}) {
    const TestBank bank = random_bank(random, pairing, 5, 203, 416);
    const MatrixView& matrix = bank.matrices[3];
    for (const int channel : {0, 77, 202}) row_start(matrix.scales, channel)[2] = 1;
    Layout layout;
    for (const int index : {3, 1, 3}) layout.add(index, 7);
    expect_variable(bank, random_input(random, bank, layout.capacity), layout);
  }
}

TEST_P(Grouped, OneGraphServesChangingGroups) {
  Random random(9);
  const TestBank bank = random_bank(random, kNvfp4, 5, 203, 416);
  const LinearResult source = random_input(random, bank, 500);
  const GroupedOperands operands = grouped_operands(stream(), bank, source, 500);
  const RowGroups groups = random_layout(random, 10, 5, 40).on(stream());
  const Graph graph = [&] {
    const VariablePlan plan(stream(),
                            {operands.bank.spec(), 10, 40, 500, {}, {}, GetParam().portable});
    return stream().capture([&] { plan.execute(stream(), groups, operands); });
  }();
  for (const int most_rows : {40, 0, 1, 33, 7}) {
    const Layout layout = random_layout(random, 10, 5, most_rows + (most_rows == 0));
    stream().copy_blocking(groups.indices, host_view(layout.indices));
    stream().copy_blocking(groups.offsets, host_view(layout.offsets));
    stream().copy_blocking(groups.rows, host_view(layout.rows));
    if (most_rows == 0) stream().fill(groups.rows, 0);
    stream().fill_bytes(operands.output, 0xFF);
    graph.launch(stream());
    expect_groups(stream(), bank, source, operands.output,
                  most_rows == 0 ? std::vector<ExpectedGroup>{} : layout.expected());
  }
}

TEST(GroupedChecks, BadOperandsAreRefusedByName) {
  const Stream stream = Context::host().create_stream();
  Random random(10);
  const TestBank bank = random_bank(random, kNvfp4, 3, 32, 64);
  Layout layout;
  for (const int rows : {2, 4}) layout.add(1, rows);
  const GroupedOperands good = grouped_operands(stream, bank, random_input(random, bank, 6), 6);
  const VariablePlan plan(stream, {good.bank.spec(), 2, 4, 6});
  const auto refuses = [&](const std::string& text,
                           const std::function<void(RowGroups&, GroupedOperands&)>& spoil) {
    RowGroups groups = layout.on(stream);
    GroupedOperands operands = good;
    spoil(groups, operands);
    EXPECT_THAT([&] { plan.execute(stream, groups, operands); },
                fails_with(ErrorCode::InvalidArgument, text));
  };
  refuses("rows: expected i32, u32 or i64[2], got none",
          [](auto& groups, auto&) { groups.rows = {}; });
  refuses("offsets: expected i32, u32 or i64[2], got f32[2]",
          [](auto& groups, auto&) { groups.offsets.dtype = DType::F32; });
  refuses("indices: expected at most 2 groups",
          [&](auto& groups, auto&) { groups.indices = stream.allocate(DType::I32, {3}); });
  refuses("scale_offsets: expected none",
          [](auto& groups, auto&) { groups.scale_offsets = groups.rows; });
  refuses("input: expected bf16[6, 64]",
          [](auto&, auto& operands) { operands.input = operands.input.slice(0, 0, 5); });
  refuses("alphas: expected f32[3], got f32[2]",
          [](auto&, auto& operands) { operands.alphas = operands.alphas.slice(0, 0, 2); });
  refuses("bias: expected bf16, f16 or f32[3, 32]",
          [](auto&, auto& operands) { operands.bias = operands.alphas; });
  refuses("overlaps input",
          [](auto&, auto& operands) { operands.output = operands.input.slice(1, 0, 32); });
  refuses("bank: expected 3 x nvfp4[32, 64] for bf16, got 2 x", [&](auto&, auto& operands) {
    operands.bank = random_bank(random, kNvfp4, 2, 32, 64).pack(stream);
  });
  EXPECT_THAT([&] { plan.execute_pair(stream, layout.on(stream), good, good); },
              fails_with(ErrorCode::InvalidArgument, "up.output: expected memory of its own"));
  EXPECT_THAT(
      [&] {
        IndexedPlan(stream, {good.bank.spec(), 8}).execute(stream, layout.on(stream).indices, good);
      },
      fails_with(ErrorCode::InvalidArgument, "output: expected 2 groups of at most 1 rows"));
  EXPECT_THAT(
      [&] {
        VariablePlan(stream, {good.bank.spec(), 2, 4, int64_t{1} << 40});
      },
      fails_with(ErrorCode::InvalidArgument, "max_rows: expected 1 to 2^25"));
  expect_groups(stream, bank, {}, good.output, {});
}

TEST(GroupedChecks, ABankIsOfLikeMatrices) {
  const Stream stream = Context::host().create_stream();
  Random random(11);
  const MatrixView matrix = random_matrix(random, NVFP4, 32, 64);
  const auto refuses = [&](const std::vector<std::vector<MatrixView>>& banks,
                           const std::string& text) {
    EXPECT_THAT([&] { pack_bank(stream, banks); }, fails_with(ErrorCode::InvalidArgument, text));
  };
  refuses({{}}, "matrices: expected 1 or more, got none");
  refuses({{matrix, matrix}, {matrix}}, "banks: expected as many matrices in each, got 2 and 1");
  refuses({{matrix, slice_rows(matrix, 0, 16)}}, "matrix 1 of the bank: expected nvfp4[32, 64]");
  refuses({{matrix, {NVFP4, matrix.codes}}}, "matrix 1 of the bank: scales: expected");
}

}  // namespace
}  // namespace sluice::test
