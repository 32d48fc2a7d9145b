#include "attention/source.hpp"

#include "core/fail.hpp"
#include "device/wgmma.hpp"
#include "weights/dequantizer.hpp"

namespace sluice::attention {
namespace {

std::string initializer(const Tiling& t) {
  return concat("{.head_dim = ", t.head_dim, ", .cache_bytes = ", t.cache_bytes,
                ", .soft_cap = ", t.soft_cap, ", .box_keys = ", t.box_keys,
                ", .decodes = ", t.decodes, ", .tma = ", t.tma, ", .warpgroups = ", t.warpgroups,
                ", .warps_rows = ", t.warps_rows, ", .warps_keys = ", t.warps_keys,
                ", .warps_columns = ", t.warps_columns, ", .keys = ", t.keys,
                ", .stages = ", t.stages, ", .query_stages = ", t.query_stages, "}");
}

BuiltinKernel kernel(const Tiling& tiling, DType dtype) {
  const std::string name =
      concat("sluice_", tiling.decodes ? "decode" : "prefill", "_", tiling.head_dim);
  std::string text = "#include \"attention/kernels/attention.cuh\"\n";
  if (tiling.warpgroups) {
    text += device::Wgmma{dtype, tiling.keys}.definition();
    text += device::Wgmma{.operand = tiling.widens() ? DType::F16 : dtype,
                          .columns = tiling.head_dim,
                          .a_in_registers = true,
                          .transposes_b = true}
                .definition();
  }
  text +=
      concat("namespace sluice::device::attention {\nconstexpr Tiling kTiling", initializer(tiling),
             ";\nextern \"C\" __global__ __maxnreg__(", tiling.registers(), ")\nvoid ", name,
             "(const __grid_constant__ Arguments arguments) {\n  Attention<kTiling, ",
             element_type(dtype), ", WindowMask>::run(arguments);\n}\n}\n");
  return {name, text};
}

}  // namespace

std::vector<BuiltinKernel> kernels(const Schedule& schedule, DType dtype) {
  std::vector<BuiltinKernel> all{kernel(schedule.decode.tiling, dtype)};
  if (schedule.prefill) all.push_back(kernel(schedule.prefill->tiling, dtype));
  return all;
}

}  // namespace sluice::attention
