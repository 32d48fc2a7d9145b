#include "attention/source.hpp"

#include "core/fail.hpp"
#include "weights/dequantizer.hpp"

namespace sluice::attention {
namespace {

/// The body of a function of (sums, a, b, accumulate). With A in registers, B is transposed.
std::string wgmma_body(DType dtype, int columns, bool a_in_registers) {
  const int count = columns / 2;
  std::string places;
  std::string sums;
  for (int i = 0; i < count; ++i) {
    places += concat(i > 0 ? ", %" : "%", i);
    sums += concat(i > 0 ? ", " : "", R"("+f"(sums[)", i, "])");
  }
  const int a = count + 2;
  return concat(R"( { asm volatile("{ .reg .pred p; setp.ne.b32 p, %)", count + 1,
                ", 0; wgmma.mma_async.sync.aligned.m64n", columns, "k16.f32.", dtype, ".", dtype,
                " {", places, "}, ",
                a_in_registers ? concat("{%", a, ", %", a + 1, ", %", a + 2, ", %", a + 3, "}")
                               : concat("%", a),
                ", %", count, ", p, 1, 1, ", a_in_registers ? "1" : "0, 0", R"(; }" : )", sums,
                R"( : "l"(b), "r"(int{accumulate}), )",
                a_in_registers ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : R"("l"(a))",
                "); }\n");
}

std::string initializer(const Tiling& t) {
  return concat("{.head_dim = ", t.head_dim, ", .cache_bytes = ", t.cache_bytes,
                ", .soft_cap = ", t.soft_cap, ", .piece_keys = ", t.piece_keys,
                ", .decodes = ", t.decodes, ", .tma = ", t.tma, ", .warpgroups = ", t.warpgroups,
                ", .warps_rows = ", t.warps_rows, ", .warps_keys = ", t.warps_keys,
                ", .warps_columns = ", t.warps_columns, ", .keys = ", t.keys,
                ", .stages = ", t.stages, ", .query_stages = ", t.query_stages, "}");
}

BuiltinKernel kernel(const Tiling& tiling, DType dtype) {
  const std::string name =
      concat("sluice_", tiling.decodes ? "decode" : "prefill", "_", tiling.head_dim);
  std::string text =
      "#include \"attention/kernels/attention.cuh\"\nnamespace sluice::device::attention {\n";
  if (tiling.warpgroups) {
    text += concat(
        "__forceinline__ void scores_mma(float* sums, uint64_t a, uint64_t b, bool accumulate)",
        wgmma_body(dtype, tiling.keys, false),
        "__forceinline__ void values_mma(float* sums, const uint32_t* a, uint64_t b, bool "
        "accumulate)",
        wgmma_body(tiling.widens() ? DType::F16 : dtype, tiling.head_dim, true));
  }
  text += concat("constexpr Tiling kTiling", initializer(tiling),
                 ";\nextern \"C\" __global__ __maxnreg__(", tiling.registers(), ")\nvoid ", name,
                 "(const __grid_constant__ Arguments arguments) {\n  Attention<kTiling, ",
                 element_type(dtype), ">::run(arguments);\n}\n}\n");
  return {name, text};
}

}  // namespace

std::vector<BuiltinKernel> kernels(const Schedule& schedule, DType dtype) {
  std::vector<BuiltinKernel> all{kernel(schedule.decode.tiling, dtype)};
  if (schedule.prefill) all.push_back(kernel(schedule.prefill->tiling, dtype));
  return all;
}

}  // namespace sluice::attention
