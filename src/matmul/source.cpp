#include "matmul/source.hpp"

#include "core/fail.hpp"

namespace sluice::matmul {
namespace {

using device::Engine;
using device::Tiling;

const char* element_type(DType dtype) {
  return dtype == DType::BF16 ? "BF16" : dtype == DType::F16 ? "F16" : "F32";
}

/// One instruction, for `columns` columns from `first` on.
std::string wgmma_statement(DType input, int first, int columns) {
  const int count = columns / 2;
  std::string places;
  std::string sums;
  for (int i = 0; i < count; ++i) {
    places += concat(i > 0 ? ", %" : "%", i);
    sums += concat(i > 0 ? ", " : "", R"("+f"(sums[)", first / 2 + i, "])");
  }
  return concat(R"(  asm volatile("wgmma.mma_async.sync.aligned.m64n)", columns, "k16.f32.", input,
                ".", input, " {", places, "}, {%", count, ", %", count + 1, ", %", count + 2, ", %",
                count + 3, "}, %", count + 4, R"(, 1, 1, 1, 0;" : )", sums,
                R"( : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b + )",
                first * Tiling::kRowBytes / 16, "));\n");
}

std::string warpgroup_mma(const Tiling& tiling, DType input, int columns) {
  // ptxas wants an instruction to fit the registers that a thread starts with, plus 30.
  const int width = columns / 2 + 30 <= tiling.launch_registers() ? columns : columns / 2;
  std::string text = concat("template <> __forceinline__ void warpgroup_mma<", element_type(input),
                            ", ", columns, ">(float* sums, const uint32_t* a, uint64_t b) {\n");
  for (int first = 0; first < columns; first += width) text += wgmma_statement(input, first, width);
  return text + "}\n";
}

std::string initializer(const Tiling& t) {
  return concat("{.engine = Engine(", static_cast<int>(t.engine), "), .rows = ", t.rows,
                ", .warps_n = ", t.warps_n, ", .tiles_per_warp = ", t.tiles_per_warp,
                ", .warps_k = ", t.warps_k, ", .chunks_per_warp = ", t.chunks_per_warp,
                ", .cluster = ", t.cluster, ", .stages = ", t.stages, ", .pieces = ", t.pieces,
                ", .residents = ", t.residents, ", .tile_bytes = ", t.tile_bytes, "}");
}

}  // namespace

std::string decoder_type(WeightFormat weight, DType input) {
  return concat("Fp4<", element_type(input), ", ", scale_block(weight), ">");
}

BuiltinKernel product_kernel(const Tiling& tiling, const ProductTypes& types) {
  std::string text = "#include \"matmul/kernels/product.cuh\"\nnamespace sluice::device {\n";
  for (int pieces = 1; tiling.engine == Engine::Warpgroup && pieces <= tiling.pieces; pieces *= 2) {
    text += warpgroup_mma(tiling, types.input, tiling.rows / pieces);
  }
  const std::string name = concat("sluice_product_", tiling.rows, "x", tiling.channels());
  text +=
      concat("constexpr Tiling kTiling", initializer(tiling), ";\n",
             "extern \"C\" __global__ __maxnreg__(", tiling.launch_registers(), ")\nvoid ", name,
             "(const __grid_constant__ ProductArguments arguments) {\n  Product<kTiling, ",
             decoder_type(types.weight, types.input), ", ", element_type(types.output),
             tiling.engine == Engine::Portable ? ", Portable" : ", Bulk",
             "Loader<kTiling>>::run(arguments);\n}\n}\n");
  return {name, text};
}

}  // namespace sluice::matmul
