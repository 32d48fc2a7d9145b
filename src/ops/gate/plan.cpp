#include "plan/plan.hpp"

#include "formats/host_matrix.hpp"
#include "ops/gate/gating.hpp"
#include "ops/gate/kernels/arguments.cuh"
#include "sluice/ops/gate.hpp"

namespace sluice {

template <>
struct Op<GateSpec> : OpOf<GatePlan> {
  static constexpr const char* kName = "GatePlan";

  static RowGate gate_of(const Spec& spec) { return {spec.gate, spec.interleaved}; }

  static void check(const Spec& spec) {
    require_count("width", spec.width, 29);
    gate_of(spec).check();
    require_plain_dtype(spec.dtype);
  }
  static Symbols symbols(const Spec& spec) {
    return {{"dtype", spec.dtype},
            {"width", spec.width},
            {"n", gate_of(spec).inputs() * spec.width},
            {"rows", size_up_to(kMaxExtent)}};
  }
  static OperandTable table(const Operands& o) {
    return {reads("input", o.input, "dtype[rows, n]", "n is 2 * width, or width for ReLU2."),
            writes("output", o.output, "dtype[rows, width]", "Only ReLU2 works in place.")
                .may_be("input")};
  }
  static void check(const Spec& spec, const Operands& o) {
    require(gate_of(spec).inputs() == 1 || o.output.size() == 0 || o.output.data != o.input.data,
            "output: expected memory of its own beside a gate of two values, got that of input");
  }

  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* /*faults*/) {
    parallel_rows(o.input.shape[0], o.input.shape[1], [&](int64_t begin, int64_t end) {
      std::vector<double> values(o.input.shape[1]);
      for (int64_t row = begin; row < end; ++row) {
        decode(spec.dtype, row_start(o.input, row), values);
        encode(spec.dtype, gate_of(spec).apply(values), row_start(o.output, row));
      }
    });
  }

  Op(const Spec& spec, KernelList& kernels)
      : kernel(kernels.add(gate_of(spec).kernel(spec.dtype))) {}
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    using namespace device::gate;
    const int64_t run = kRunBytes / byte_size(spec.dtype, 1);
    const auto is_aligned = [&](const TensorView& view) {
      return reinterpret_cast<uintptr_t>(view.data) % kRunBytes == 0 && view.strides[0] % run == 0;
    };
    launches.add(
        kernel, cover_rows(o.input.shape[0], ceil_div(spec.width, run), kThreads),
        Arguments{.input = o.input.data,
                  .output = o.output.data,
                  .input_stride = o.input.strides[0],
                  .output_stride = o.output.strides[0],
                  .rows = static_cast<int>(o.input.shape[0]),
                  .width = static_cast<int>(spec.width),
                  .limit = spec.gate.limit,
                  .by_runs = spec.width % run == 0 && is_aligned(o.input) && is_aligned(o.output)});
  }

  KernelId kernel;
};

template class Plan<GateSpec, GateOperands>;

}  // namespace sluice
