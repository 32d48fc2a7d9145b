#pragma once

#include "gemm/kernels/arguments.cuh"
#include "gemm/source.hpp"
#include "plan/launches.hpp"

namespace sluice::gemm {

/// Cuts [rows, n] into tiles for `blocks` blocks, so that the last to finish does so soonest.
device::DenseWork dense_work(const device::Tiling& tiling, int rows, int n, int blocks);

/// Checked operands with at least one row. Those that are left out are null.
struct GemmCall {
  const device::PackedMatrix& weight;
  const TensorView& input;
  const TensorView& output;
  const TensorView* bias = nullptr;
  const TensorView* residual = nullptr;
  const float* alphas = nullptr;
  device::InputScales input_scales{};
  const float* input_global_scale = nullptr;
  device::InputNorm norm{};
  bool global_divides = false;
  bool bias_in_halves = false;
  float alpha = 1;
  float beta = 1;
  float gate_limit = 0;
  float output_scale = 1;
};

/// Gives a GEMM the scales of its checked, quantised input.
void add_input_scales(GemmCall& call, const MatrixView& input);

/// All but the work and the pacing.
device::GemmArguments gemm_arguments(const device::Tiling& tiling, const GemmCall& call);

device::Pacing choose_pacing(const device::Tiling& tiling, int chunks);

/// The threads, padding warps included, with which two blocks of a kernel do not fit on one SM.
int threads_with_padding(const device::Tiling& tiling, int registers);

/// A dense kernel, for weights of one shape.
struct Gemm {
  Gemm(const device::Tiling& tiling, const GemmTypes& types, int64_t n, int64_t k,
       KernelList& kernels);

  void launch(Launches& launches, const GemmCall& call) const;

  device::Tiling tiling;
  KernelId kernel;
  int sms;  ///< That its tiles are shared among.
  device::Pacing pacing{};
  bool is_padded;
  int shared_bytes;
};

}  // namespace sluice::gemm
