#include "ops/gate/gating.hpp"

#include "core/fail.hpp"
#include "gemm/kernels/arguments.cuh"
#include "ops/linear/reference.hpp"
#include "ops/linear/spec.hpp"
#include "weights/dequantizer.hpp"

namespace sluice {

void RowGate::check() const {
  if (gate) require_epilogue(gating(), *gate, 0);
  require(!interleaved || gating() != Gating::None,
          "interleaved: expected a gate function of two values, got ", gate ? "ReLU2" : "none");
}

Gating RowGate::gating() const {
  if (!gate || gate->function == GateFunction::ReLU2) return Gating::None;
  return interleaved ? Gating::Interleaved : Gating::Halves;
}

std::string RowGate::device_type() const {
  static_assert(static_cast<int>(device::Gate::ReLU2) == 1 + static_cast<int>(GateFunction::ReLU2));
  return concat("GateOf<Gate{", gate ? 1 + static_cast<int>(gate->function) : 0, "}, ",
                interleaved ? "true" : "false", ">");
}

BuiltinKernel RowGate::kernel(DType dtype) const {
  return entry_kernel(
      "gate", "ops/gate/kernels/gate.cuh", "gate::Arguments", "gate::kThreads",
      concat("gate::run<", element_type(dtype), ", ", device_type(), ">(arguments)"));
}

std::vector<double> RowGate::apply(std::span<const double> row) const {
  const LinearResult epilogue{.gate = gate.value_or(Gate{})};
  const ExactLinear exact(epilogue, {});
  std::vector<double> outputs(row.size() / inputs());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (inputs() == 1) {
      outputs[i] = exact.ungated(row[i]);
    } else {
      const size_t first = interleaved ? 2 * i : i;
      outputs[i] = exact.activation(row[first]) *
                   exact.partner(row[first + (interleaved ? 1 : outputs.size())]);
    }
  }
  return outputs;
}

}  // namespace sluice
