#include "ops/sample/operands.hpp"

#include "formats/matrix_parts.hpp"
#include "weights/dequantizer.hpp"

namespace sluice::sampling {

void check_logits(int64_t vocabulary, DType logits) {
  require_count("vocabulary", vocabulary, 22);
  require(is_plain_dtype(logits), "logits: expected bf16, f16 or f32, got ", logits);
}

Symbols symbols_for(int64_t vocabulary, DType logits, std::string_view batch, int64_t most) {
  return {{"logits", logits},
          {"i32", DType::I32},
          {"u32", DType::U32},
          {"vocabulary", vocabulary},
          {"words", ceil_div(vocabulary, 32)},
          {batch, size_up_to(most)},
          {"drafts", AtMost{device::kMostDrafts}},
          {"biases", AtMost{device::kMostBiases}},
          {"top", AtMost{device::kMostTopLogprobs}}};
}

void require_with(const char* name, const TensorView& needed, const char* other_name,
                  const TensorView& other) {
  require(needed.is_set() || !other.is_set(), name, ": expected a tensor with ", other_name,
          ", got none");
}

device::Strided strided(const TensorView& view) {
  if (!view.is_set()) return {};
  return {static_cast<uint8_t*>(view.data),
          {pitch_of(view, 0), view.rank() > 1 ? pitch_of(view, 1) : 0},
          view.dtype == DType::I64};
}

int width_of(const TensorView& view) {
  return view.is_set() ? static_cast<int>(view.shape[view.rank() - 1]) : 0;
}

}  // namespace sluice::sampling
