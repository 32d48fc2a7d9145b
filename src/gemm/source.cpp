#include "gemm/source.hpp"

#include "core/fail.hpp"

namespace sluice::gemm {
namespace {

using device::Engine;
using device::Tiling;

/// One instruction, for `columns` columns from `first` on.
std::string wgmma_statement(const WeightDequantizer& dequantizer, int first, int columns) {
  const int count = columns / 2;
  std::string places;
  std::string sums;
  for (int i = 0; i < count; ++i) {
    places += concat(i > 0 ? ", %" : "%", i);
    sums += concat(i > 0 ? ", " : "", R"("+f"(sums[)", first / 2 + i, "])");
  }
  const bool is_plain = dequantizer.tile.is_plain();
  const bool is_fp8 = dequantizer.operand == DType::E4M3;
  const std::string a =
      is_plain ? concat("%", count + 2)
               : concat("{%", count + 2, ", %", count + 3, ", %", count + 4, ", %", count + 5, "}");
  // Only 16-bit operands in shared memory say whether they are transposed.
  const char* not_transposed = is_fp8 ? "" : is_plain ? ", 0, 0" : ", 0";
  return concat(R"(  asm volatile("{ .reg .pred p; setp.ne.b32 p, %)", count + 1,
                ", 0; wgmma.mma_async.sync.aligned.m64n", columns, is_fp8 ? "k32" : "k16", ".f32.",
                dequantizer.operand, ".", dequantizer.operand, " {", places, "}, ", a, ", %", count,
                ", p, 1, 1", not_transposed, R"(; }" : )", sums, R"( : "l"(b + )",
                first * device::kChunkBytes / 16, R"(), "r"(int{accumulate}), )",
                is_plain ? R"("l"(a))" : R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))", ");\n");
}

std::string warpgroup_mma(const Tiling& tiling, const WeightDequantizer& dequantizer, int columns) {
  // ptxas wants an instruction to fit the registers that a thread starts with, plus 30.
  const int width = columns / 2 + 30 <= tiling.launch_registers() ? columns : columns / 2;
  std::string text =
      concat("template <> __forceinline__ void warpgroup_mma<", columns, ">(float* sums, ",
             dequantizer.tile.is_plain() ? "uint64_t" : "const uint32_t*",
             " a, uint64_t b, bool accumulate) {\n");
  for (int first = 0; first < columns; first += width)
    text += wgmma_statement(dequantizer, first, width);
  return text + "}\n";
}

std::string initializer(const Tiling& t) {
  return concat("{.engine = Engine(", static_cast<int>(t.engine), "), .rows = ", t.rows,
                ", .warps_n = ", t.warps_n, ", .tiles_per_warp = ", t.tiles_per_warp,
                ", .warps_k = ", t.warps_k, ", .chunks_per_warp = ", t.chunks_per_warp,
                ", .cluster = ", t.cluster, ", .stages = ", t.stages, ", .pieces = ", t.pieces,
                ", .residents = ", t.residents, ", .tile = {", t.tile.bytes, ", ", t.tile.promotes,
                ", ", t.tile.has_block_scales, "}, .feed = Feed(", static_cast<int>(t.feed),
                "), .queue = ", t.queue, ", .stages_output = ", t.stages_output,
                ", .row_bytes = ", t.row_bytes, ", .holds_all_rows = ", t.holds_all_rows, "}");
}

/// `more` are the template's arguments after the first three.
BuiltinKernel kernel(const Tiling& tiling, const GemmTypes& types,
                     const std::vector<std::string>& headers, const std::string& more) {
  const WeightDequantizer& dequantizer = types.dequantizer;
  const bool is_grouped = tiling.is_grouped();
  std::string text = concat("#include \"weights/formats/", dequantizer.header, "\"\n");
  for (const std::string& header : headers) text += concat("#include \"", header, "\"\n");
  text += "namespace sluice::device {\n";
  const int pieces = tiling.is_by_rows() ? 1 : tiling.pieces;
  for (int piece = 1; tiling.engine == Engine::Warpgroup && piece <= pieces;
       piece += is_grouped ? 1 : piece) {
    text += warpgroup_mma(tiling, dequantizer, tiling.columns() / pieces * piece);
  }
  const bool widens = tiling.engine == Engine::Portable && dequantizer.operand == DType::E4M3;
  const std::string name =
      concat(is_grouped ? "sluice_grouped_" : "sluice_gemm_", tiling.rows, "x", tiling.channels());
  text += concat("constexpr Tiling kTiling", initializer(tiling),
                 ";\nextern \"C\" __global__ __maxnreg__(", tiling.launch_registers(), ")\nvoid ",
                 name, "(const __grid_constant__ ", is_grouped ? "Grouped" : "Gemm",
                 "Arguments arguments) {\n  ", is_grouped ? "Grouped" : "", "Gemm<kTiling, ",
                 widens ? "Plain<PortableE4M3>" : dequantizer.type, ", Terms<",
                 element_type(types.output), ", Gate(", static_cast<int>(types.gate),
                 "), LateScale(", static_cast<int>(types.late_scale), "), ", is_grouped, ">", more,
                 ">::run(arguments);\n}\n}\n");
  return {name, text};
}

}  // namespace

BuiltinKernel gemm_kernel(const Tiling& tiling, const GemmTypes& types) {
  return kernel(tiling, types, {"gemm/kernels/gemm.cuh"}, "");
}

BuiltinKernel grouped_kernel(const Tiling& tiling, const GemmTypes& types,
                             const GroupedTypes& grouped) {
  std::vector<std::string> headers = grouped.headers;
  headers.emplace_back("gemm/kernels/grouped_gemm.cuh");
  return kernel(tiling, types, headers,
                concat(", ", grouped.inputs, ", ", grouped.router, ", ", grouped.may_pair));
}

}  // namespace sluice::gemm
