#pragma once

// An epilogue that quantises, by a given scale, the rows that the next GEMM reads.

#include "gemm/kernels/terms.cuh"
#include "ops/quantize/kernels/rounding.cuh"

namespace sluice::device {

template <class Terms>
struct QuantizesOutput : Terms {
  struct Output : E4M3 {
    static uint16_t pair(float first, float second) { return e4m3_pair(first, second); }
    static uint8_t from_float(float value) { return e4m3_pair(value, 0); }
  };

  static bool has_residual(const GemmArguments&) { return false; }
  static float residual_if(bool, const uint8_t*) { return 0; }
  static float combine(const GemmArguments& arguments, float gate, float up) {
    return scaled(arguments, Terms::combine(arguments, gate, up));
  }
  static float activate(const GemmArguments& arguments, float value) {
    return scaled(arguments, Terms::activate(arguments, value));
  }

 private:
  /// An infinity becomes NaN, where the conversion would saturate it.
  static float scaled(const GemmArguments& arguments, float value) {
    return fmaf(value, arguments.output_factor, value * 0);
  }
};

}  // namespace sluice::device
