#include "ops/dequantize/row_reader.hpp"
#include "sluice/ops/dequantize.hpp"

namespace sluice {

struct detail::DequantizeState {
  DequantizeSpec spec;
  RowReader reader;
};

DequantizePlan::DequantizePlan(const Stream& stream, const DequantizeSpec& spec)
    : Handle(std::make_shared<detail::DequantizeState>(
          detail::DequantizeState{spec, {stream, spec.format, spec.output}})) {}

void DequantizePlan::precompile(const DequantizeSpec& spec, const DeviceProperties& device) {
  RowReader::precompile(spec.format, spec.output, device);
}

void DequantizePlan::execute(const Stream& stream, const DequantizeOperands& operands) const {
  backend().reader.execute(stream, "input", operands.input, operands.output);
}

const DequantizeSpec& DequantizePlan::spec() const { return backend().spec; }

}  // namespace sluice
