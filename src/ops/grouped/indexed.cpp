#include "ops/grouped/checks.hpp"
#include "ops/grouped/runner.hpp"
#include "ops/linear/checks.hpp"
#include "runtime/operands.hpp"
#include "runtime/vectors.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice {

struct detail::IndexedState {
  IndexedSpec spec;
  GroupedRunner runner;
};

namespace {

LinearSpec linear_spec(const IndexedSpec& spec) {
  return {spec.bank.weight, spec.max_group_rows, spec.output, spec.gate, spec.portable};
}

GroupedRunner::Specs checked_products(const IndexedSpec& spec) {
  validate(spec.bank);
  require_row_capacity("max_groups", spec.max_groups, spec.bank.weight);
  require_row_capacity("max_group_rows", spec.max_group_rows, spec.bank.weight);
  require_row_capacity("max_groups * max_group_rows", spec.max_groups * spec.max_group_rows,
                       spec.bank.weight);
  validate(linear_spec(spec));
  require(spec.input <= IndexedInput::Gathered, "input: expected an IndexedInput, got the value ",
          static_cast<int>(spec.input));
  const int64_t most = spec.input == IndexedInput::Gathered ? kMaxGroupedRows : 1;
  require(spec.top_k >= 1 && spec.top_k <= most, "top_k: expected ",
          most == 1 ? "1 unless the input is Gathered" : "1 to 2^25", ", got ", spec.top_k);

  GroupedRunner::Specs products;
  const auto add = [&](int64_t groups, int64_t rows) {
    products.push_back({.linear = linear_spec(spec),
                        .load = {static_cast<int>(groups), static_cast<double>(rows), true},
                        .gathers = spec.input != IndexedInput::PerGroup});
    products.back().linear.max_rows = rows;
  };
  // One token's experts need narrow tiles to fill the device.
  if (spec.max_groups > 8) add(8, 1);
  for (const int64_t rows : height_ranges(spec.max_group_rows)) add(spec.max_groups, rows);
  return products;
}

}  // namespace

IndexedPlan::IndexedPlan(const Stream& stream, const IndexedSpec& spec)
    : Handle(std::make_shared<detail::IndexedState>(detail::IndexedState{
          spec, {stream, checked_products(spec), {stream, "IndexedPlan", spec.poll_faults}}})) {}

void IndexedPlan::precompile(const IndexedSpec& spec, const DeviceProperties& device) {
  GroupedRunner::precompile(checked_products(spec), device);
}

void IndexedPlan::execute(const Stream& stream, const TensorView& indices,
                          const GroupedOperands& operands) const {
  const auto& [spec, runner] = backend();
  require_plan_stream(runner.stream(), stream);
  validate(spec.bank, output_type(linear_spec(spec)), stream.device(), operands);
  require_contiguous("indices", indices, {DType::I32, DType::U32, DType::I64}, indices.shape,
                     stream.device());
  require_disjoint("output", operands.output, "indices", indices);
  const int64_t groups = indices.size();
  require(groups <= spec.max_groups, "indices: expected at most ", spec.max_groups, ", got ",
          indices);
  const int64_t rows = operands.output.shape[0];
  const int64_t height = groups > 0 ? rows / groups : 0;
  require(rows == groups * height && height <= spec.max_group_rows, "output: expected ", groups,
          " groups of at most ", spec.max_group_rows, " rows, got ", operands.output);
  if (rows == 0) return;
  const int64_t inputs =
      spec.input == IndexedInput::Broadcast ? height : ceil_div(rows, spec.top_k);
  require(input_rows(operands).shape[0] == inputs, "input: expected ", inputs, " rows for ", groups,
          " groups of ", height, ", got ", input_rows(operands));
  runner.run(stream,
             {.indices = indices_of(indices),
              .groups = static_cast<int>(groups),
              .matrices = static_cast<int>(spec.bank.matrices),
              .most_rows = static_cast<int>(height),
              .output_rows = static_cast<int>(rows),
              .scale_rows = static_cast<int>(rows),
              .input_rows = static_cast<int>(inputs),
              .top_k = static_cast<int>(spec.top_k)},
             {.indices = indices}, operands);
}

const IndexedSpec& IndexedPlan::spec() const { return backend().spec; }

const Status& IndexedPlan::status() const { return backend().runner.status(); }

}  // namespace sluice
