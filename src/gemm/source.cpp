#include "gemm/source.hpp"

#include "core/fail.hpp"
#include "device/wgmma.hpp"

namespace sluice::gemm {
namespace {

using device::Engine;
using device::Tiling;

std::string initializer(const Tiling& t) {
  return concat("{.engine = Engine(", static_cast<int>(t.engine), "), .rows = ", t.rows,
                ", .warps_n = ", t.warps_n, ", .tiles_per_warp = ", t.tiles_per_warp,
                ", .warps_k = ", t.warps_k, ", .chunks_per_warp = ", t.chunks_per_warp,
                ", .cluster = ", t.cluster, ", .stages = ", t.stages, ", .slices = ", t.slices,
                ", .residents = ", t.residents, ", .tile = {", t.tile.bytes, ", ", t.tile.promotes,
                ", ", t.tile.has_block_scales, "}, .feed = Feed(", static_cast<int>(t.feed),
                "), .queue = ", t.queue, ", .stages_output = ", t.stages_output,
                ", .row_bytes = ", t.row_bytes, ", .holds_all_rows = ", t.holds_all_rows,
                ", .block_scaled = BlockScaledMma(", static_cast<int>(t.block_scaled),
                t.multicasts ? "), .multicasts = 1}" : ")}");
}

/// The parts of a kernel's source that batch invariance may change.
struct Arithmetic {
  std::string format;
  std::string terms;
  std::string specializations{};

  bool operator==(const Arithmetic&) const = default;
};

bool quantizes_blocks(const Tiling& tiling, const GemmTypes& types) {
  return tiling.stages_output && types.gate != device::Gate::None &&
         types.gate < device::Gate::ReLU2;
}

Arithmetic usual_arithmetic(const Tiling& tiling, const GemmTypes& types, bool of_bank) {
  const bool widens = tiling.engine == Engine::Portable && types.dequantizer.operand == DType::E4M3;
  const bool quantizes = types.output == DType::E4M3;
  std::string terms = concat("Terms<", element_type(quantizes ? DType::F32 : types.output),
                             ", Gate(", static_cast<int>(types.gate), "), LateScale(",
                             static_cast<int>(types.late_scale), "), ", of_bank, ">");
  if (quantizes_blocks(tiling, types)) terms = concat("QuantizesBlocks<", terms, ">");
  const std::string format =
      widens ? types.dequantizer.type_for("PortableE4M3") : types.dequantizer.type();
  return {tiling.is_block_scaled() ? concat("BlockScaled<", format, ">") : format,
          quantizes ? concat("QuantizesOutput<", terms, ">") : terms};
}

/// Most kernels need no change, and are shared with ordinary plans.
Arithmetic invariant_arithmetic(const Tiling& tiling, const GemmTypes& types,
                                Arithmetic arithmetic) {
  if (tiling.engine != Engine::Warpgroup && types.dequantizer.header == "int4.cuh")
    arithmetic.format = concat("AlwaysScalesCodes<", arithmetic.format, ">");
  if (types.dequantizer.header == "folded_fp4.cuh")
    arithmetic.format = concat("PromotesEachChunk<", arithmetic.format, ">");
  if (tiling.is_by_rows()) arithmetic.terms = concat("FusesBias<", arithmetic.terms, ">");
  if (tiling.row_bytes > 0) {
    arithmetic.specializations =
        concat("template <> __forceinline__ void NormalizedRows<kTiling, ",
               element_type(types.dequantizer.operand), R"(>::sum_squares(float (&sums)[1]) const {
  const auto scaled = [&](int round, int i) { return value(inputs_[0][round], i) * units_[0]; };
  sums[0] = sum_squares_as_rms_norm<kTiling, kEach>(pipeline_, scaled);
}
)");
  }
  return arithmetic;
}

BuiltinKernel kernel(const Tiling& tiling, const GemmTypes& types, const Entry& entry,
                     bool of_bank) {
  const WeightDequantizer& dequantizer = types.dequantizer;
  const bool is_grouped = tiling.is_grouped();
  std::string text = concat("#include \"weights/formats/", dequantizer.header, "\"\n");
  if (tiling.is_block_scaled()) text += "#include \"gemm/kernels/block_scaled_loop.cuh\"\n";
  if (tiling.row_bytes > 0) text += "#include \"gemm/kernels/normalized_rows.cuh\"\n";
  for (const std::string& header : entry.headers) text += concat("#include \"", header, "\"\n");
  const Arithmetic usual = usual_arithmetic(tiling, types, of_bank);
  const Arithmetic arithmetic =
      types.batch_invariant ? invariant_arithmetic(tiling, types, usual) : usual;
  if (arithmetic != usual) text += "#include \"gemm/kernels/batch_invariant.cuh\"\n";
  if (types.output == DType::E4M3) text += "#include \"gemm/kernels/e4m3_output.cuh\"\n";
  if (quantizes_blocks(tiling, types)) text += "#include \"gemm/kernels/block_fp8_output.cuh\"\n";
  const int slices = tiling.is_by_rows() ? 1 : tiling.slices;
  for (int slice = 1; tiling.engine == Engine::Warpgroup && slice <= slices;
       slice += is_grouped ? 1 : slice) {
    device::Wgmma wgmma{dequantizer.operand, tiling.columns() / slices * slice,
                        !dequantizer.tile.is_plain()};
    // ptxas wants an instruction to fit the registers that a thread starts with, plus 30.
    if (wgmma.columns / 2 + 30 > tiling.launch_registers()) wgmma.instructions = 2;
    text += wgmma.definition();
  }
  const std::string name = concat("sluice_", entry.name, "_", tiling.rows, "x", tiling.channels());
  text += concat("namespace sluice::device {\nconstexpr Tiling kTiling", initializer(tiling), ";\n",
                 arithmetic.specializations, "extern \"C\" __global__ __maxnreg__(",
                 tiling.launch_registers(), ")\nvoid ", name, "(const __grid_constant__ ",
                 entry.arguments, " arguments) {\n  ", entry.type, "<kTiling, ", arithmetic.format,
                 ", ", arithmetic.terms, entry.more, ">::run(arguments);\n}\n}\n");
  return {name, text};
}

}  // namespace

BuiltinKernel gemm_kernel(const Tiling& tiling, const GemmTypes& types) {
  return kernel(tiling, types, {"gemm", "Gemm", "GemmArguments", {"gemm/kernels/gemm.cuh"}}, false);
}

BuiltinKernel bank_kernel(const Tiling& tiling, const GemmTypes& types, const Entry& entry) {
  return kernel(tiling, types, entry, true);
}

BuiltinKernel grouped_kernel(const Tiling& tiling, const GemmTypes& types,
                             const GroupedTypes& grouped) {
  std::vector<std::string> headers = grouped.headers;
  headers.emplace_back("gemm/kernels/grouped_gemm.cuh");
  return bank_kernel(tiling, types,
                     {"grouped", "GroupedGemm", "GroupedArguments", headers,
                      concat(", ", grouped.inputs, ", ", grouped.router, ", ", grouped.may_pair)});
}

}  // namespace sluice::gemm
