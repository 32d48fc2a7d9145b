#include "ops/lora/pool.hpp"
#include "ops/lora/schedule.hpp"
#include "plan/plan.hpp"
#include "sluice/ops/lora.hpp"

namespace sluice {

template <>
struct Op<LoraShrinkSpec> : OpOf<LoraShrinkPlan> {
  static constexpr const char* kName = "LoraShrinkPlan";

  static void check(const Spec& spec) {
    require_count("k", spec.k, 24);
    require(spec.k % 8 == 0, "k: expected a multiple of 8, got ", spec.k);
    require_range("parts", spec.parts, 1, device::lora::kMostParts);
    lora::check_pool(spec.rank, spec.dtype);
  }
  static Symbols symbols(const Spec& spec) {
    return {{"dtype", spec.dtype},
            {"k", spec.k},
            {"rank", spec.rank},
            {"parts", spec.parts},
            {"tokens", size_up_to(lora::kMostTokens)}};
  }
  static OperandTable table(const Operands& o) {
    return {reads("input", o.input, "dtype[tokens, k]", "The input of the base GEMM.").aligned(),
            reads("a", o.a, "dtype[slots, parts, rank, k]", "Each adapter's lora_A.").aligned(),
            reads("scales", o.scales, "f32[slots]", "Each adapter's factor, such as alpha / rank."),
            lora::adapters_row(o.adapters),
            lora::ranks_row(o.ranks),
            writes("output", o.output, "dtype[tokens, parts, rank]",
                   "Values past the rank of a token's adapter are left as they are.")
                .aligned()};
  }

  static device::lora::Assignment assignment(const Spec& spec, const Operands& o,
                                             device::FaultRecord* faults) {
    return lora::assignment_of(o.adapters, o.ranks, o.a.shape[0], spec.rank, faults);
  }

  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    parallel_rows(o.input.shape[0], spec.k * spec.rank, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const auto [slot, rank] = lora::adapter_of(assignment(spec, o, faults), token);
        if (rank == 0) continue;
        const std::vector<double> input = lora::read_run(o.input, {token}, spec.k);
        std::vector<double> sums(rank);
        for (int64_t part = 0; part < spec.parts; ++part) {
          for (int64_t row = 0; row < rank; ++row) {
            const std::vector<double> a = lora::read_run(o.a, {slot, part, row}, spec.k);
            sums[row] = static_cast<const float*>(o.scales.data)[slot] *
                        std::inner_product(a.begin(), a.end(), input.begin(), 0.0);
          }
          encode(spec.dtype, sums, lora::run_at(o.output, {token, part}));
        }
      }
    });
  }

  Op(const Spec& spec, KernelList& kernels) : schedule(spec, kernels) {}
  static std::string describe(const Spec& /*spec*/, int64_t tokens) {
    return "sluice_" + lora::kernel_name("shrink", tokens);
  }
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    const auto [kernel, config] = schedule.launch(o.input.shape[0], o.a.shape[0]);
    const int64_t splits = config.cluster.x * config.block.x / device::kWarpSize;
    launches.add(kernel, config,
                 device::lora::ShrinkArguments{.assignment = assignment(spec, o, launches.faults()),
                                               .input = static_cast<const uint16_t*>(o.input.data),
                                               .input_stride = o.input.strides[0],
                                               .a = static_cast<const uint16_t*>(o.a.data),
                                               .slot_stride = o.a.strides[0],
                                               .part_stride = o.a.strides[1],
                                               .row_stride = o.a.strides[2],
                                               .scales = static_cast<const float*>(o.scales.data),
                                               .output = lora::shrunk_of(o.output),
                                               .k = static_cast<int>(spec.k),
                                               .parts = static_cast<int>(spec.parts),
                                               .cluster = static_cast<int>(config.cluster.x),
                                               .warp_steps = static_cast<int>(ceil_div(
                                                   spec.k, splits * device::lora::kStepColumns))});
  }

  lora::ShrinkSchedule schedule;
};

template class Plan<LoraShrinkSpec, LoraShrinkOperands>;

}  // namespace sluice
