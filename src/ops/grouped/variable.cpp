#include "ops/grouped/grouped_op.hpp"

namespace sluice {

struct PairOperands {
  RowGroups groups;
  GroupedOperands gate;
  GroupedOperands up;
};

template <>
struct Op<VariableSpec> : GroupedOp<VariablePlan> {
  static constexpr const char* kName = "VariablePlan";

  static void check(const Spec& spec) {
    validate(spec.bank);
    require_count("max_groups", spec.max_groups, 25);
    require_row_capacity("max_rows", spec.max_rows, spec.bank.weight);
    require(spec.max_group_rows >= 1 && spec.max_group_rows <= spec.max_rows,
            "max_group_rows: expected 1 to max_rows, ", spec.max_rows, ", got ",
            spec.max_group_rows);
    validate(linear_spec(spec));
  }
  static Symbols symbols(const Spec& spec) { return grouped_symbols(spec, spec.max_rows); }
  static OperandTable group_rows(const RowGroups& groups) {
    return {
        reads("indices", groups.indices, "index[groups]", "Each group's matrix.").reads_i64(),
        reads("rows", groups.rows, "index[groups]", "Its height."),
        reads("offsets", groups.offsets, "index[groups]",
              "Its first row, in the input and in the output."),
        reads("scale_offsets", groups.scale_offsets, "index[groups] | none",
              "With swizzled scales of the input: its first row in those. By default as offsets.")};
  }
  static OperandTable table(const Operands& o) {
    OperandTable rows = group_rows(o.groups);
    add_gemm_rows(rows, "", o.gemm, "rows");
    return rows;
  }
  static OperandTable table(const PairOperands& o) {
    OperandTable rows = group_rows(o.groups);
    add_gemm_rows(rows, "gate.", o.gate, "rows");
    add_gemm_rows(rows, "up.", o.up, "rows");
    return rows;
  }

  static void check_side(const RowGroups& groups, const GroupedOperands& gemm) {
    check_grouped_operands(gemm);
    require(
        !groups.scale_offsets.is_set() ||
            (!gemm.input.is_set() && gemm.quantized_input.scale_layout == ScaleLayout::Swizzled),
        "scale_offsets: expected none for an input without swizzled scales, got ",
        groups.scale_offsets);
  }
  static void check(const Spec& /*spec*/, const Operands& o) { check_side(o.groups, o.gemm); }
  static void check(const Spec& /*spec*/, const PairOperands& o) {
    for (const auto& [name, side] : {std::pair{"gate.", &o.gate}, {"up.", &o.up}}) {
      try {
        check_side(o.groups, *side);
      } catch (const Error& error) {
        fail(error.code(), name, error.what());
      }
    }
  }

  /// For GEMMs of one height.
  static device::Routes routes(const Spec& spec, const RowGroups& groups,
                               const GroupedOperands& first, const GroupedOperands& second,
                               device::FaultRecord* faults) {
    const auto scale_rows = [](const MatrixView& input) {
      return static_cast<int>(std::min(
          input.scales.size() / swizzled_shape(1, scale_grid(input).columns)[1], kMaxExtent));
    };
    const auto height = static_cast<int>(first.output.shape[0]);
    return {.indices = indices_of(groups.indices),
            .rows = static_cast<const int*>(groups.rows.data),
            .offsets = static_cast<const int*>(groups.offsets.data),
            .scale_offsets = static_cast<const int*>(groups.scale_offsets.data),
            .status = faults,
            .groups = static_cast<int>(groups.indices.shape[0]),
            .matrices = static_cast<int>(spec.bank.matrices),
            .most_rows = static_cast<int>(spec.max_group_rows),
            .output_rows = height,
            .scale_rows = groups.scale_offsets.is_set()
                              ? std::min(scale_rows(first.quantized_input),
                                         scale_rows(second.quantized_input))
                              : height,
            .input_rows = height,
            .top_k = 1};
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    grouped_reference(routes(spec, o.groups, o.gemm, o.gemm, faults), o.gemm,
                      spec.gate.value_or(Gate{}));
  }
  static void reference(const Spec& spec, const PairOperands& o, device::FaultRecord* faults) {
    for (const GroupedOperands* side : {&o.gate, &o.up}) {
      grouped_reference(routes(spec, o.groups, o.gate, o.up, faults), *side,
                        spec.gate.value_or(Gate{}));
    }
  }

  static std::vector<BankGemmSpec> loads(const Spec& spec) {
    std::vector<BankGemmSpec> all;
    const int64_t mean = std::min(ceil_div(spec.max_rows, spec.max_groups), spec.max_group_rows);
    for (const int64_t rows : height_ranges(mean)) {
      all.push_back({.linear = linear_spec(spec),
                     .load = {static_cast<int>(spec.max_groups), static_cast<double>(rows), false},
                     .types = {.may_pair = true}});
    }
    return all;
  }
  Op(const Spec& spec, KernelList& kernels) : GroupedOp{{}, {loads(spec), kernels}} {}
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    gemms.launch(launches, routes(spec, o.groups, o.gemm, o.gemm, launches.faults()), o.gemm);
  }
  void launch(const Spec& spec, const PairOperands& o, Launches& launches) const {
    gemms.launch(launches, routes(spec, o.groups, o.gate, o.up, launches.faults()), o.gate, &o.up);
  }
};

template class Plan<VariableSpec, VariableOperands>;

VariablePlan::VariablePlan(const Stream& stream, const VariableSpec& spec)
    : Plan(stream, spec),
      pair_contract_(std::make_shared<detail::Contract>(backend().contract_for<PairOperands>())) {}

void VariablePlan::execute_pair(const Stream& stream, const RowGroups& groups,
                                const GroupedOperands& gate, const GroupedOperands& up) const {
  backend().execute(stream, *pair_contract_, PairOperands{groups, gate, up});
}

}  // namespace sluice
