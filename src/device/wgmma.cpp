#include "device/wgmma.hpp"

#include "core/fail.hpp"

namespace sluice::device {

std::string Wgmma::definition() const {
  std::string text = concat("template <> __forceinline__ void sluice::device::wgmma_",
                            a_in_registers ? "rs<" : "ss<", columns, transposes_b ? ", true" : "",
                            ">(float* d, ", a_in_registers ? "const uint32_t*" : "uint64_t",
                            " a, uint64_t b, bool accumulate) {\n");
  const int width = columns / instructions;
  const int count = width / 2;
  const bool is_fp8 = operand == DType::E4M3;
  // The operands are `count` accumulators, then B, whether to accumulate, and A.
  const auto places = [](int first, int end) {
    std::string list;
    for (int i = first; i < end; ++i) list += concat(i > first ? ", %" : "{%", i);
    return list + "}";
  };
  // Only 16-bit operands in shared memory say whether they are transposed.
  const std::string transposes =
      is_fp8 ? "" : concat(a_in_registers ? ", " : ", 0, ", int{transposes_b});
  for (int first = 0; first < columns; first += width) {
    text += concat(R"(  asm volatile("{ .reg .pred p; setp.ne.b32 p, %)", count + 1,
                   ", 0; wgmma.mma_async.sync.aligned.m64n", width, is_fp8 ? "k32" : "k16", ".f32.",
                   operand, ".", operand, " ", places(0, count), ", ",
                   a_in_registers ? places(count + 2, count + 6) : concat("%", count + 2), ", %",
                   count, ", p, 1, 1", transposes, R"(; }")");
    for (int i = 0; i < count; ++i)
      text += concat(i > 0 ? ", " : " : ", R"("+f"(d[)", first / 2 + i, "])");
    text += concat(R"( : "l"(b + )", first * 128 / 16, R"(), "r"(int{accumulate}), )",
                   a_in_registers ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : R"("l"(a))",
                   ");\n");
  }
  return text + "}\n";
}

}  // namespace sluice::device
