#pragma once

// Tensor-core products. In all of them lane 4g + t holds rows g and g + 8 of 16: columns 2t, 2t +
// 1, 2t + 8 and 2t + 9 of A, and columns 2t and 2t + 1 of each 8 of the sums.

#include "device/floats.cuh"

namespace sluice::device {

/// Four 8x8 matrices; lanes 8i to 8i + 7 give the row addresses of matrix i.
inline void load_matrices(uint32_t* words, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

/// sums[16x8] += a[16x16] b[16x8], by one warp.
template <class Element>
void warp_mma(float* sums, const uint32_t* a, const uint32_t* b) {
#define SLUICE_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (Element::kIsBF16) {
    SLUICE_MMA("bf16");
  } else {
    SLUICE_MMA("f16");
  }
#undef SLUICE_MMA
}

/// sums[64 x kColumns] += a[64x16] b[16 x kColumns], by four warps, asynchronously. Inline assembly
/// cannot take a pack of operands, so the host writes the widths that a kernel uses.
template <class Element, int kColumns>
void warpgroup_mma(float* sums, const uint32_t* a, uint64_t b_descriptor);

/// Describes a B whose columns are swizzled 128-byte rows in shared memory.
inline uint64_t swizzled_descriptor(uint32_t address) {
  constexpr uint64_t kEightRowsApart = uint64_t{1024 / 16} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return (address & 0x3FFFF) / 16 | kEightRowsApart | kSwizzle128;
}

/// Comes between writing registers and the products that read them.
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
