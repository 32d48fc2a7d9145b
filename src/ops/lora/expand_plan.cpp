#include "ops/gate/gating.hpp"
#include "ops/lora/pool.hpp"
#include "ops/lora/schedule.hpp"
#include "plan/plan.hpp"
#include "sluice/ops/lora.hpp"

namespace sluice {

template <>
struct Op<LoraExpandSpec> : OpOf<LoraExpandPlan> {
  static constexpr const char* kName = "LoraExpandPlan";

  static RowGate gate_of(const Spec& spec) { return {spec.gate, spec.interleaved}; }
  static int64_t columns(const Spec& spec) {
    return std::reduce(spec.widths.begin(), spec.widths.end());
  }

  static void check(const Spec& spec) {
    const std::vector<int64_t>& widths = spec.widths;
    require(!widths.empty() && std::ssize(widths) <= device::lora::kMostParts,
            "widths: expected 1 to ", device::lora::kMostParts, " parts, got ", widths.size());
    gate_of(spec).check();
    const bool in_halves = gate_of(spec).gating() == Gating::Halves;
    const int64_t unit = 8 * gate_of(spec).inputs();
    for (const int64_t width : widths) {
      require_count("widths", width, 24);
      require(width % unit == 0, "widths: expected multiples of ", unit, ", got ", width);
    }
    require(!in_halves || (widths.size() <= 2 && widths.front() == widths.back()),
            "widths: expected one part, or two of one width, for gates in halves, got ",
            widths.size(), " parts of ", widths.front(), " to ", widths.back());
    lora::check_pool(spec.rank, spec.dtype);
  }
  static Symbols symbols(const Spec& spec) {
    return {{"dtype", spec.dtype},
            {"rank", spec.rank},
            {"parts", std::ssize(spec.widths)},
            {"n", columns(spec)},
            {"width", columns(spec) / gate_of(spec).inputs()},
            {"tokens", size_up_to(lora::kMostTokens)}};
  }
  static OperandTable table(const Operands& o) {
    return {
        reads("input", o.input, "dtype[tokens, parts, rank]", "As a LoraShrinkPlan wrote it.")
            .aligned(),
        reads("b", o.b, "dtype[slots, n, rank]",
              "Each adapter's lora_B, part after part. n is the sum of the widths.")
            .aligned(),
        lora::adapters_row(o.adapters),
        lora::ranks_row(o.ranks),
        reads("base", o.base, "dtype[tokens, n]", "The output of the base GEMM, before any gate.")
            .aligned(),
        writes("output", o.output, "dtype[tokens, width]",
               "width is n, or n / 2 with a gate of two values, which does not work in place.")
            .aligned()
            .may_be("base")};
  }
  static void check(const Spec& spec, const Operands& o) {
    require(gate_of(spec).inputs() == 1 || o.output.size() == 0 || o.output.data != o.base.data,
            "output: expected memory of its own beside a gate of two values, got that of base");
  }

  static device::lora::Assignment assignment(const Spec& spec, const Operands& o,
                                             device::FaultRecord* faults) {
    return lora::assignment_of(o.adapters, o.ranks, o.b.shape[0], spec.rank, faults);
  }

  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    parallel_rows(o.base.shape[0], columns(spec) * spec.rank, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const auto [slot, rank] = lora::adapter_of(assignment(spec, o, faults), token);
        std::vector<double> sums = lora::read_run(o.base, {token}, columns(spec));
        for (int64_t part = 0, column = 0; rank > 0 && part < std::ssize(spec.widths); ++part) {
          const std::vector<double> input = lora::read_run(o.input, {token, part}, rank);
          for (const int64_t last = column + spec.widths[part]; column < last; ++column) {
            const std::vector<double> b = lora::read_run(o.b, {slot, column}, rank);
            sums[column] += std::inner_product(b.begin(), b.end(), input.begin(), 0.0);
          }
        }
        encode(spec.dtype, gate_of(spec).apply(sums), row_start(o.output, token));
      }
    });
  }

  Op(const Spec& spec, KernelList& kernels) : schedule(spec, kernels) {}
  static std::string describe(const Spec& /*spec*/, int64_t tokens) {
    return "sluice_" + lora::kernel_name("expand", tokens);
  }
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    device::lora::ExpandArguments arguments{
        .assignment = assignment(spec, o, launches.faults()),
        .input = lora::shrunk_of(o.input),
        .b = static_cast<const uint16_t*>(o.b.data),
        .slot_stride = o.b.strides[0],
        .row_stride = o.b.strides[1],
        .base = static_cast<const uint16_t*>(o.base.data),
        .base_stride = o.base.strides[0],
        .output = static_cast<uint16_t*>(o.output.data),
        .output_stride = o.output.strides[0],
        .widths = {},
        .partner_part = static_cast<int>(spec.widths.size()) - 1,
        .limit = gate_of(spec).limit(),
        .skips_plain_tokens = !spec.gate && o.output.data == o.base.data};
    std::ranges::copy(schedule.widths(), arguments.widths);
    const auto [kernel, config] = schedule.launch(o.base.shape[0], o.b.shape[0]);
    launches.add(kernel, config, arguments);
  }

  lora::ExpandSchedule schedule;
};

template class Plan<LoraExpandSpec, LoraExpandOperands>;

}  // namespace sluice
