#pragma once

// What NVRTC declares by itself, so that clang-tidy can read the kernels as plain C++.

#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __shared__
#define __align__(bytes) __attribute__((aligned(bytes)))

// clang-format off
struct int2 { int x, y; };
struct int4 { int x, y, z, w; };
struct uint2 { unsigned x, y; };
struct uint3 { unsigned x, y, z; };
struct uint4 { unsigned x, y, z, w; };
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;

template <class A, class B> auto min(A a, B b) -> decltype(a + b);
template <class A, class B> auto max(A a, B b) -> decltype(a + b);
template <class T, class Value> T atomicAdd(T*, Value);
template <class T, class Value> T atomicAnd(T*, Value);
template <class T, class Value> T atomicExch(T*, Value);
template <class T, class Value> T atomicInc(T*, Value);
template <class T, class Value> T atomicMax(T*, Value);
template <class T, class Value> T atomicOr(T*, Value);
template <class T> T __ldcg(const T*);
template <class T> T __ldcs(const T*);
template <class T> T __shfl_sync(unsigned, T, int, int = 32);
template <class T> T __shfl_up_sync(unsigned, T, unsigned, int = 32);
template <class T> T __shfl_xor_sync(unsigned, T, int, int = 32);
template <class T> T __reduce_add_sync(unsigned, T);
template <class T> T __reduce_max_sync(unsigned, T);
template <class T> T __reduce_min_sync(unsigned, T);
template <class T> unsigned __match_any_sync(unsigned, T);
// clang-format on

void __syncthreads(), __syncwarp(unsigned = ~0U), __threadfence(), __threadfence_system();
int __syncthreads_or(int), __syncthreads_count(int);
int __all_sync(unsigned, int), __any_sync(unsigned, int);
unsigned __ballot_sync(unsigned, int);

int __clz(int), __ffs(int), __ffsll(long long), __popc(unsigned);
unsigned __byte_perm(unsigned, unsigned, unsigned), __vmaxu2(unsigned, unsigned);
int __dp4a(int, int, int), __dp2a_lo(int, int, int);
unsigned __dp4a(unsigned, unsigned, unsigned), __dp2a_lo(unsigned, unsigned, unsigned);
unsigned __funnelshift_l(unsigned, unsigned, unsigned);
unsigned __funnelshift_lc(unsigned, unsigned, unsigned);
unsigned __reduce_or_sync(unsigned, unsigned);
unsigned __funnelshift_r(unsigned, unsigned, unsigned);

unsigned __isGlobal(const void*);
unsigned long __cvta_generic_to_shared(const void*);
void* __cvta_shared_to_generic(unsigned long);
void* memcpy(void*, const void*, unsigned long);

int __float_as_int(float), ilogbf(float);
unsigned __float_as_uint(float);
bool isfinite(double), isnan(double);
float __uint_as_float(unsigned), __expf(float), __log2f(float), __frcp_rn(float);
float expm1f(float);
float erff(float), expf(float), logf(float), fabsf(float), rsqrtf(float), ldexpf(float, int);
float log1pf(float), tanhf(float), ceilf(float);
float __fadd_rn(float, float), __fmul_rn(float, float), __fdiv_rn(float, float);
float __fdividef(float, float), copysignf(float, float), fmaxf(float, float), fminf(float, float);
float __fmaf_rn(float, float, float), fmaf(float, float, float);
double __hiloint2double(int, int), fabs(double), fma(double, double, double), ldexp(double, int);
