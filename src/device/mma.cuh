#pragma once

// Tensor-core MMAs. In all of them lane 4g + t holds rows g and g + 8 of 16: words t and t + 4 of
// the eight in a row of A, and columns 2t and 2t + 1 of each 8 of the accumulators.

#include "device/floats.cuh"

namespace sluice::device {

/// Four 8x8 matrices; lanes 8i to 8i + 7 give the row addresses of matrix i.
#define SLUICE_LDMATRIX(transposed)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" transposed ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])                 \
               : "r"(row)                                                                       \
               : "memory")
inline void load_matrices(uint32_t* words, uint32_t row) { SLUICE_LDMATRIX(""); }
inline void load_transposed_matrices(uint32_t* words, uint32_t row) { SLUICE_LDMATRIX(".trans"); }
#undef SLUICE_LDMATRIX

/// Of an 8x8 matrix of 16-bit values, of which lane 4g + t has columns 2t and 2t + 1 of row g.
inline uint32_t transpose_matrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

/// accum[16x8] += a b, by one warp, over 32 bytes of K.
template <class Element>
void warp_mma(float* accum, const uint32_t* a, const uint32_t* b);

#define SLUICE_WARP_MMA(Element, shape, type)                                         \
  template <>                                                                         \
  inline void warp_mma<Element>(float* accum, const uint32_t* a, const uint32_t* b) { \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type                       \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
        : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])              \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));          \
  }
SLUICE_WARP_MMA(BF16, "m16n8k16", "bf16")
SLUICE_WARP_MMA(F16, "m16n8k16", "f16")
#if __CUDA_ARCH__ >= 890
SLUICE_WARP_MMA(E4M3, "m16n8k32", "e4m3")
#endif
#undef SLUICE_WARP_MMA

/// E4M3 on tensor cores that lack it. Every E4M3 value is an f16, and K may come in any order.
struct WidenedE4M3 : E4M3 {};

template <>
inline void warp_mma<WidenedE4M3>(float* accum, const uint32_t* a, const uint32_t* b) {
#pragma unroll
  for (int odd = 0; odd < 2; ++odd) {
    const uint32_t wide_a[] = {E4M3::widen(a[0], odd), E4M3::widen(a[1], odd),
                               E4M3::widen(a[2], odd), E4M3::widen(a[3], odd)};
    const uint32_t wide_b[] = {E4M3::widen(b[0], odd), E4M3::widen(b[1], odd)};
    warp_mma<F16>(accum, wide_a, wide_b);
  }
}

// The portable kernels widen on Hopper too, so that this is tested there.
#if __CUDA_ARCH__ < 890 || __CUDA_ARCH__ == 900
using PortableE4M3 = WidenedE4M3;
#else
using PortableE4M3 = E4M3;
#endif

/// Tensor cores would round f32 to 11 bits, so lanes shuffle the operands and use FMAs.
template <>
inline void warp_mma<F32>(float* accum, const uint32_t* a, const uint32_t* b) {
  const int lane = threadIdx.x % kWarpSize;
  const auto from = [](uint32_t word, int source) {
    return __uint_as_float(__shfl_sync(0xFFFFFFFF, word, source));
  };
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    const float rows[] = {from(a[k / 4 * 2], lane / 4 * 4 + k % 4),
                          from(a[k / 4 * 2 + 1], lane / 4 * 4 + k % 4)};
    const float columns[] = {from(b[k / 4], lane % 4 * 8 + k % 4),
                             from(b[k / 4], lane % 4 * 8 + 4 + k % 4)};
#pragma unroll
    for (int i = 0; i < 4; ++i) accum[i] = fmaf(rows[i / 2], columns[i % 2], accum[i]);
  }
}

/// accum[64 x kColumns] += a b, by four warps, asynchronously, over 32 bytes of K. A is in shared
/// memory (ss) or in four registers (rs). Inline assembly cannot take a pack of operands, so the
/// host's Wgmma writes the forms that a kernel uses.
template <int kColumns>
void wgmma_ss(float* accum, uint64_t a, uint64_t b, bool accumulate = true);
template <int kColumns, bool kTransposesB = false>
void wgmma_rs(float* accum, const uint32_t* a, uint64_t b, bool accumulate = true);

/// Describes swizzled 128-byte rows in shared memory, in groups of eight. A transposed B also needs
/// the pitch from one 128 bytes of its columns to the next.
inline uint64_t swizzled_descriptor(uint32_t address, uint64_t group_pitch = 1024,
                                    uint64_t chunk_pitch = 0) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return (address & 0x3FFFF) / 16 | chunk_pitch / 16 << 16 | group_pitch / 16 << 32 | kSwizzle128;
}

/// Comes between writing registers and the wgmmas that read them.
inline void warpgroup_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
void warpgroup_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

/// Keeps the compiler from moving a register's reads and writes across a fence or a wait.
inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
inline void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class Value, int kCount>
void pin(Value (&values)[kCount]) {
#pragma unroll
  for (Value& value : values) pin(value);
}

template <int kRegisters>
void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace sluice::device
