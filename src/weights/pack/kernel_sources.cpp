#include "weights/pack/packed_state.hpp"

namespace sluice {
namespace {

/// `action` is "pack" or "unpack".
BuiltinKernel format_kernel(const WeightSpec& spec, const char* action) {
  const WeightDequantizer dequantizer = dequantizer_of(spec);
  const std::string function =
      concat(action, dequantizer.tile.is_plain() ? "_plain" : "_quantized");
  // The format's file must agree with its row of the table, by which the memory was sized.
  std::string body =
      concat("using Format = ", dequantizer.type(),
             ";\n  static_assert(Format::Share::kTileBytes == ", dequantizer.tile.bytes, ");\n  ");
  if (is_microscaled(spec.format))
    body += concat("static_assert(Format::kScaleBlock == ", scale_block(spec.format), ");\n  ");
  const std::string header = std::string_view(action) == "pack" ? function : action;
  BuiltinKernel kernel =
      entry_kernel(action, concat("weights/pack/kernels/", header, ".cuh"), "PackArguments",
                   "kPackThreads", concat(body, function, "<Format>(arguments)"));
  kernel.text.insert(0, concat("#include \"weights/formats/", dequantizer.header, "\"\n"));
  return kernel;
}

}  // namespace

std::vector<BuiltinKernel> pack_kernels(const WeightSpec& spec) {
  return {format_kernel(spec, "pack"),
          {"sluice_pack_end", R"(extern "C" __global__ void sluice_pack_end() {})"}};
}

BuiltinKernel unpack_kernel(const WeightSpec& spec) { return format_kernel(spec, "unpack"); }

}  // namespace sluice
