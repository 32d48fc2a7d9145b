#include "formats/matrix_parts.hpp"
#include "ops/grouped/checks.hpp"
#include "ops/grouped/runner.hpp"
#include "ops/linear/checks.hpp"
#include "runtime/operands.hpp"
#include "runtime/vectors.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice {

struct detail::VariableState {
  VariableSpec spec;
  GroupedRunner runner;
};

namespace {

LinearSpec linear_spec(const VariableSpec& spec) {
  return {spec.bank.weight, spec.max_group_rows, spec.output, spec.gate, spec.portable};
}

GroupedRunner::Specs checked_products(const VariableSpec& spec) {
  validate(spec.bank);
  require(spec.max_groups >= 1 && spec.max_groups <= kMaxGroupedRows,
          "max_groups: expected 1 to 2^25, got ", spec.max_groups);
  require_row_capacity("max_rows", spec.max_rows, spec.bank.weight);
  require(spec.max_group_rows >= 1 && spec.max_group_rows <= spec.max_rows,
          "max_group_rows: expected 1 to max_rows, ", spec.max_rows, ", got ", spec.max_group_rows);
  validate(linear_spec(spec));

  GroupedRunner::Specs products;
  const int64_t mean = std::min(ceil_div(spec.max_rows, spec.max_groups), spec.max_group_rows);
  for (const int64_t rows : height_ranges(mean)) {
    products.push_back(
        {.linear = linear_spec(spec),
         .load = {static_cast<int>(spec.max_groups), static_cast<double>(rows), false},
         .types = {.may_pair = true}});
  }
  return products;
}

/// The rows that the input's scales hold.
int64_t scale_rows(const RowGroups& groups, const GroupedOperands& operands) {
  if (!groups.scale_offsets.is_set()) return operands.output.shape[0];
  const MatrixView& input = operands.quantized_input;
  require(!operands.input.is_set() && input.scale_layout == ScaleLayout::Swizzled,
          "scale_offsets: expected none for an input without swizzled scales, got ",
          groups.scale_offsets);
  return std::min(input.scales.size() / swizzled_shape(1, scale_grid(input).columns)[1],
                  kMaxExtent);
}

void validate_side(const VariableSpec& spec, Device device, const RowGroups& groups,
                   const GroupedOperands& operands) {
  validate(spec.bank, output_type(linear_spec(spec)), device, operands);
  const TensorView& output = operands.output;
  require(output.shape[0] <= spec.max_rows, "output: expected at most ", spec.max_rows,
          " rows, got ", output);
  require(input_rows(operands).shape[0] == output.shape[0], "input: expected the output's ",
          output.shape[0], " rows, got ", input_rows(operands));
  for (const auto& [name, view] : {std::pair{"indices", &groups.indices},
                                   {"rows", &groups.rows},
                                   {"offsets", &groups.offsets},
                                   {"scale_offsets", &groups.scale_offsets}}) {
    if (view->is_set()) require_disjoint("output", output, name, *view);
  }
}

device::Routes checked_routes(const VariableSpec& spec, Device device, const RowGroups& groups,
                              const GroupedOperands& operands) {
  const auto& [indices, rows, offsets, scale_offsets] = groups;
  require(indices.rank() == 1 && indices.shape[0] <= spec.max_groups,
          "indices: expected a vector of at most ", spec.max_groups, ", got ", indices);
  require_contiguous("indices", indices, {DType::I32, DType::U32, DType::I64}, indices.shape,
                     device);
  const auto words = [&](const char* name, const TensorView& view) {
    require_contiguous(name, view, {DType::I32, DType::U32}, groups.indices.shape, device);
    return static_cast<const int*>(view.data);
  };
  const int height = static_cast<int>(operands.output.shape[0]);
  return {.indices = indices_of(indices),
          .rows = words("rows", rows),
          .offsets = words("offsets", offsets),
          .scale_offsets = scale_offsets.is_set() ? words("scale_offsets", scale_offsets) : nullptr,
          .groups = height > 0 ? static_cast<int>(indices.shape[0]) : 0,
          .matrices = static_cast<int>(spec.bank.matrices),
          .most_rows = static_cast<int>(spec.max_group_rows),
          .output_rows = height,
          .scale_rows = static_cast<int>(scale_rows(groups, operands)),
          .input_rows = height,
          .top_k = 1};
}

}  // namespace

VariablePlan::VariablePlan(const Stream& stream, const VariableSpec& spec)
    : Handle(std::make_shared<detail::VariableState>(detail::VariableState{
          spec, {stream, checked_products(spec), {stream, "VariablePlan", spec.poll_faults}}})) {}

void VariablePlan::precompile(const VariableSpec& spec, const DeviceProperties& device) {
  GroupedRunner::precompile(checked_products(spec), device);
}

void VariablePlan::execute(const Stream& stream, const RowGroups& groups,
                           const GroupedOperands& operands) const {
  const auto& [spec, runner] = backend();
  require_plan_stream(runner.stream(), stream);
  validate_side(spec, stream.device(), groups, operands);
  runner.run(stream, checked_routes(spec, stream.device(), groups, operands), groups, operands);
}

void VariablePlan::execute_pair(const Stream& stream, const RowGroups& groups,
                                const GroupedOperands& gate, const GroupedOperands& up) const {
  const auto& [spec, runner] = backend();
  require_plan_stream(runner.stream(), stream);
  for (const auto& [name, side, other] : {std::tuple{"gate", &gate, &up}, {"up", &up, &gate}}) {
    try {
      validate_side(spec, stream.device(), groups, *side);
      require_apart(side->output, *other);
    } catch (const Error& error) {
      fail(error.code(), name, ".", error.what());
    }
  }
  require(up.output.shape == gate.output.shape, "up.output: expected the gate's shape ",
          gate.output.shape, ", got ", up.output);
  require_disjoint("up.output", up.output, "gate.output", gate.output);
  device::Routes routes = checked_routes(spec, stream.device(), groups, gate);
  routes.scale_rows =
      static_cast<int>(std::min<int64_t>(routes.scale_rows, scale_rows(groups, up)));
  runner.run(stream, routes, groups, gate, &up);
}

const VariableSpec& VariablePlan::spec() const { return backend().spec; }

const Status& VariablePlan::status() const { return backend().runner.status(); }

}  // namespace sluice
