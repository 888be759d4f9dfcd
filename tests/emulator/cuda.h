// Just enough of CUDA for g++ to compile TVM's generated source. `threads.cc` runs the threads for `driver.cc`.
#pragma once
#undef _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // Kernels need the overloads of C++.
#include <math.h>
#include <stdint.h>
#include <string.h>

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

#pragma GCC visibility push(default)
namespace emulator {
struct Thread { dim3 thread, block; unsigned char* shared; };
extern __thread Thread* current __attribute__((tls_model("initial-exec")));
// Returns 0, or a description of what went wrong.
const char* launch(unsigned blocks, unsigned threads, size_t shared_bytes, void (*body)(void*), void* closure);
int barrier(int vote);
// Waits for the warp, and returns the 32 values that its lanes gave.
const uint64_t* exchange(uint64_t value);

template <class T> T from_lane(T value, unsigned lane) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  memcpy(&value, exchange(bits) + lane % 32, sizeof value);
  return value;
}
inline unsigned lane() { return current->thread.x % 32; }
}  // namespace emulator
#pragma GCC visibility pop

#define __device__
#define __forceinline__ inline
#define threadIdx emulator::current->thread
#define blockIdx emulator::current->block
#define CUDART_INF_F INFINITY
#define CUDART_INF ((double)INFINITY)
typedef unsigned char uchar;
typedef _Float16 half;
struct nv_bfloat16 {
  uint16_t bits;
  nv_bfloat16() = default;
  nv_bfloat16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, 4);
    bits = isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t wide = (uint32_t)bits << 16;
    float value;
    memcpy(&value, &wide, 4);
    return value;
  }
};

inline void __syncthreads() { emulator::barrier(0); }
inline int __syncthreads_count(int vote) { return emulator::barrier(vote); }
inline int __syncthreads_or(int vote) { return emulator::barrier(vote) != 0; }
inline void __threadfence() {}
inline void __nanosleep(unsigned) {}
inline void __syncwarp() { emulator::exchange(0); }
inline unsigned __ballot_sync(unsigned, int vote) {
  const uint64_t* votes = emulator::exchange(vote != 0);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
  return bits;
}
template <class T> T __shfl_sync(unsigned, T value, int lane) { return emulator::from_lane(value, lane); }
template <class T> T __shfl_xor_sync(unsigned, T value, int mask) { return emulator::from_lane(value, emulator::lane() ^ mask); }
template <class T> T __shfl_up_sync(unsigned, T value, unsigned distance) {
  return emulator::from_lane(value, emulator::lane() - (emulator::lane() >= distance ? distance : 0));
}
template <class T> T __reduce_min_sync(unsigned, T value) {
  const uint64_t* values = emulator::exchange(value);
  for (int lane = 0; lane < 32; ++lane) value = (T)values[lane] < value ? (T)values[lane] : value;
  return value;
}
template <class T> T __ldg(const T* source) { return *source; }
template <class T> void __stcs(T* target, T value) { *target = value; }
template <class T> void __stwt(T* target, T value) { *target = value; }
template <class T> T atomicExch(T* target, T value) { T old = *target; *target = value; return old; }
template <class T> T atomicAdd(T* target, T value) { T old = *target; *target = old + value; return old; }
template <class T> T atomicOr(T* target, T value) { T old = *target; *target = old | value; return old; }
template <class T> T atomicAnd(T* target, T value) { return atomicExch(target, *target & value); }
template <class T> T atomicMax(T* target, T value) { return atomicExch(target, *target > value ? *target : value); }
template <class T> T atomicCAS(T* target, T old, T value) { return atomicExch(target, *target == old ? value : *target); }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(uint64_t bits) { return bits ? __builtin_clzll(bits) : 64; }
inline int __dp2a_lo(int halves, int bytes, int sum) { return sum + int16_t(halves) * int8_t(bytes) + (halves >> 16) * int8_t(bytes >> 8); }
#define __expf expf
#define __fsqrt_rn sqrtf
#define __dsqrt_rn sqrt
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a / b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __ddiv_rn(double a, double b) { return a / b; }
// As on the GPU, a NaN loses to a number.
template <class A, class B> auto min(A a, B b) { return a < b || b != b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b || b != b ? a : b; }
