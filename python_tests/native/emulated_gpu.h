// Runs a CUDA kernel's source on a CPU, one block after another, with mma.sync emulated lane by
// lane. It checks indices, barriers and rounding, and says nothing of speed.
//
// This has the CUDA built-ins that the kernels use, and the names of csrc/cuda/intrinsics.h.
// emulated_driver.cpp schedules the threads.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/types.h"

struct Dimension {
  unsigned x;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

// Defined in emulated_driver.cpp.
namespace emulator {

constexpr int kMaxWords = 8;
using Words = uint32_t[kMaxWords];

extern __thread unsigned thread_index;
extern Dimension block_index, block_size, grid_size;
extern void* shared_memory;

void wait_at_barrier(int barrier_index, int thread_count);
// Publishes this lane's words, and returns those of all lanes once each has done so.
const Words* exchange_words(const void* words, int byte_count);
void start_copy(void* destination, const void* source);
void wait_for_copies();
void run_mma(const uint32_t (&operands)[6], uint32_t& top, uint32_t& bottom);
uint16_t round_to_float16(double value);
float widen_float16(uint16_t bits);
uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c);
int combine_flags(int flag);

}  // namespace emulator

#define threadIdx (Dimension{emulator::thread_index})
#define blockIdx emulator::block_index
#define blockDim emulator::block_size
#define gridDim emulator::grid_size
#define __shared__ static
#define __cosf cosf
#define __sinf sinf
#define __expf expf
#define __ffs __builtin_ffs
#define __float_as_uint lk::cast_bits<uint32_t, float>
#define __int_as_float lk::cast_bits<float, int>
#define __syncthreads_or emulator::combine_flags

inline float __fdividef(float a, float b) { return a / b; }
inline void __syncthreads() { emulator::wait_at_barrier(0, blockDim.x); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  std::memcpy(&value, emulator::exchange_words(&value, sizeof value)[lane], sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

inline uint32_t __reduce_max_sync(unsigned, uint32_t value) {
  const emulator::Words* lanes = emulator::exchange_words(&value, sizeof value);
  for (int lane = 0; lane < 32; lane++) value = std::max(value, lanes[lane][0]);
  return value;
}

inline uint32_t __ballot_sync(unsigned, uint32_t value) {
  const emulator::Words* lanes = emulator::exchange_words(&value, sizeof value);
  uint32_t mask = 0;
  for (int lane = 0; lane < 32; lane++) mask |= uint32_t(lanes[lane][0] != 0) << lane;
  return mask;
}

namespace lk {

template <int MantissaBits>
struct EmulatedHalf {
  static constexpr int kMantissaBits = MantissaBits;
  EmulatedHalf() = default;
  EmulatedHalf(float value) {
    const uint32_t wide = cast_bits<uint32_t>(value);
    bits = MantissaBits == 10  ? emulator::round_to_float16(value)
           : std::isnan(value) ? 0x7fff
                               : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    return MantissaBits == 10 ? emulator::widen_float16(bits)
                              : cast_bits<float>(uint32_t(bits) << 16);
  }
  static uint32_t pack_pair(float low, float high) {
    return EmulatedHalf(low).bits | uint32_t(EmulatedHalf(high).bits) << 16;
  }
  static float2 unpack_pair(uint32_t word) {
    return {cast_bits<EmulatedHalf>(uint16_t(word)), cast_bits<EmulatedHalf>(uint16_t(word >> 16))};
  }
  uint16_t bits;
};
using Float16 = EmulatedHalf<10>;
using BFloat16 = EmulatedHalf<7>;

struct Half2 {
  uint32_t bits;
};

inline Half2 multiply_add(Half2 a, Half2 b, Half2 c) {
  return {emulator::multiply_add(a.bits, b.bits, c.bits)};
}
inline Half2 operator-(Half2 a) { return {a.bits ^ 0x80008000}; }
inline Half2 operator*(Half2 a, Half2 b) { return multiply_add(a, b, -Half2{}); }
inline Half2 operator+(Half2 a, Half2 b) { return multiply_add(a, {0x3c003c00}, b); }
inline Half2 operator-(Half2 a, Half2 b) { return a + -b; }
inline Half2 copy_register(Half2 value) { return value; }

inline void run_mma(const Half2 (&a)[4], Half2 b0, Half2 b1, Half2& top, Half2& bottom) {
  emulator::run_mma({a[0].bits, a[1].bits, a[2].bits, a[3].bits, b0.bits, b1.bits}, top.bits,
                    bottom.bits);
}

inline void sync_threads(int barrier_index, int thread_count) {
  emulator::wait_at_barrier(barrier_index, thread_count);
}
inline uint4 load_streaming(const uint4* address) { return *address; }
inline uint4 reload_shared(const uint4* address) { return *address; }
inline void prefetch_to_l2(const void* address) {
  (void)*static_cast<const volatile char*>(address);
}
using emulator::start_copy, emulator::wait_for_copies;

template <class Element>
Element* materialize_address(Element* address) {
  return address;
}

template <class T>
T* get_shared_memory() {
  return static_cast<T*>(emulator::shared_memory);
}

}  // namespace lk

// What the fake cuLaunchKernel takes as a function.
struct EmulatedKernel {
  void (*run)(const void* arguments);
  int max_threads;
};

template <class Kernel>
void run_emulated_kernel(const void* bytes) {
  typename Kernel::Arguments arguments;
  std::memcpy(&arguments, bytes, sizeof arguments);
  Kernel{arguments}.run();
}

#define LK_DEFINE_KERNEL(name, Kernel) \
  extern "C" const EmulatedKernel name = {run_emulated_kernel<Kernel>, Kernel::kMaxThreads};
