#include "ops/grouped/grouped_op.hpp"

namespace sluice {

template <>
struct Op<IndexedSpec> : GroupedOp<IndexedPlan> {
  static constexpr const char* kName = "IndexedPlan";

  static void check(const Spec& spec) {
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
  }
  static Symbols symbols(const Spec& spec) {
    return grouped_symbols(spec, spec.max_groups * spec.max_group_rows);
  }
  static OperandTable table(const Operands& o) {
    OperandTable rows{
        reads("indices", o.indices, "index[...]",
              "Each group's matrix. The groups have equal shares of the output's rows.")
            .contiguous()
            .reads_i64()};
    add_gemm_rows(rows, "", o.gemm, "input_rows");
    return rows;
  }
  static void check(const Spec& spec, const Operands& o) {
    check_grouped_operands(o.gemm);
    const int64_t groups = o.indices.size();
    require(groups <= spec.max_groups, "indices: expected at most ", spec.max_groups, ", got ",
            o.indices);
    const int64_t rows = o.gemm.output.shape[0];
    const int64_t height = groups > 0 ? rows / groups : 0;
    require(rows == groups * height && height <= spec.max_group_rows, "output: expected ", groups,
            " groups of at most ", spec.max_group_rows, " rows, got ", o.gemm.output);
    const int64_t inputs =
        spec.input == IndexedInput::Broadcast ? height : ceil_div(rows, spec.top_k);
    require(rows == 0 || input_rows(o.gemm).shape[0] == inputs, "input: expected ", inputs,
            " rows for ", groups, " groups of ", height, ", got ", input_rows(o.gemm));
  }

  static device::Routes routes(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    const auto groups = static_cast<int>(o.indices.size());
    const auto rows = static_cast<int>(o.gemm.output.shape[0]);
    return {.indices = indices_of(o.indices),
            .status = faults,
            .groups = groups,
            .matrices = static_cast<int>(spec.bank.matrices),
            .most_rows = rows / groups,
            .output_rows = rows,
            .scale_rows = rows,
            .input_rows = static_cast<int>(input_rows(o.gemm).shape[0]),
            .top_k = static_cast<int>(spec.top_k)};
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    grouped_reference(routes(spec, o, faults), o.gemm, spec.gate.value_or(Gate{}));
  }

  static std::vector<BankGemmSpec> loads(const Spec& spec) {
    std::vector<BankGemmSpec> all;
    const auto add = [&](int64_t groups, int64_t rows) {
      all.push_back({.linear = linear_spec(spec),
                     .load = {static_cast<int>(groups), static_cast<double>(rows), true},
                     .gathers = spec.input != IndexedInput::PerGroup});
      all.back().linear.max_rows = rows;
    };
    // One token's experts need narrow tiles to fill the GPU.
    if (spec.max_groups > 8) add(8, 1);
    for (const int64_t rows : height_ranges(spec.max_group_rows)) add(spec.max_groups, rows);
    return all;
  }
  Op(const Spec& spec, KernelList& kernels) : GroupedOp{{}, {loads(spec), kernels}} {}
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    gemms.launch(launches, routes(spec, o, launches.faults()), o.gemm);
  }
};

template class Plan<IndexedSpec, IndexedOperands>;

}  // namespace sluice
