// PTX instructions and 16-bit types. A CUDA build of torch may lack cuda_fp16.h, so none is used.
//
// python_tests/native/emulated_gpu.h defines the same names for a host compiler.
#pragma once

#include "common/types.h"

#ifdef __CUDACC__
namespace lk {

struct Float16 {
  static constexpr int kMantissaBits = 10;
  Float16() = default;
  LK_HOST_DEVICE Float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  LK_HOST_DEVICE operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  // The bits of two rounded values.
  static LK_HOST_DEVICE uint32_t pack_pair(float low, float high) {
    uint32_t word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  }
  static LK_HOST_DEVICE float2 unpack_pair(uint32_t word) {
    float2 pair;
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
    return pair;
  }
  uint16_t bits;
};

struct BFloat16 {
  static constexpr int kMantissaBits = 7;
  BFloat16() = default;
  LK_HOST_DEVICE BFloat16(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  LK_HOST_DEVICE operator float() const { return __uint_as_float(uint32_t(bits) << 16); }
  static LK_HOST_DEVICE uint32_t pack_pair(float low, float high) {
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  }
  static LK_HOST_DEVICE float2 unpack_pair(uint32_t word) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  }
  uint16_t bits;
};

// Two float16 values in one register.
struct Half2 {
  uint32_t bits;
};

#define LK_HALF2_OPERATOR(symbol, instruction)                                 \
  LK_HOST_DEVICE Half2 operator symbol(Half2 a, Half2 b) {                     \
    asm(instruction " %0, %1, %2;" : "=r"(a.bits) : "r"(a.bits), "r"(b.bits)); \
    return a;                                                                  \
  }
LK_HALF2_OPERATOR(+, "add.f16x2")
LK_HALF2_OPERATOR(-, "sub.f16x2")
LK_HALF2_OPERATOR(*, "mul.f16x2")

LK_HOST_DEVICE Half2 operator-(Half2 a) {
  asm("neg.f16x2 %0, %1;" : "=r"(a.bits) : "r"(a.bits));
  return a;
}

LK_HOST_DEVICE Half2 multiply_add(Half2 a, Half2 b, Half2 c) {
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(c.bits) : "r"(a.bits), "r"(b.bits), "r"(c.bits));
  return c;
}

// Copies `value` so that the compiler cannot rematerialize it at each use.
LK_HOST_DEVICE Half2 copy_register(Half2 value) {
  return {__shfl_sync(~0u, value.bits, threadIdx.x & 31)};
}

// (top, bottom) += A B, for a warp's 16 x 16 fragment A and 16 x 8 fragment B, all in float16.
LK_HOST_DEVICE void run_mma(const Half2 (&a)[4], Half2 b0, Half2 b1, Half2& top, Half2& bottom) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
      : "+r"(top.bits), "+r"(bottom.bits)
      : "r"(a[0].bits), "r"(a[1].bits), "r"(a[2].bits), "r"(a[3].bits), "r"(b0.bits), "r"(b1.bits));
}

// A barrier for `thread_count` threads of a block. `__syncthreads` uses index 0.
LK_HOST_DEVICE void sync_threads(int barrier_index, int thread_count) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier_index), "r"(thread_count) : "memory");
}

// Loads read-only data that is used once, and so should not evict tables from the L1 cache.
LK_HOST_DEVICE uint4 load_streaming(const uint4* address) {
  uint4 value;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
  return value;
}

// A load from shared memory that the compiler does not merge with an earlier one.
LK_HOST_DEVICE uint4 reload_shared(const uint4* address) {
  uint4 value;
  asm volatile("ld.volatile.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(uint32_t(__cvta_generic_to_shared(address))));
  return value;
}

LK_HOST_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Starts a 16-byte copy from global to shared memory, which `wait_for_copies` completes.
LK_HOST_DEVICE void start_copy(void* destination, const void* source) {
  const uint32_t address = __cvta_generic_to_shared(destination);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
}

LK_HOST_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Hides how a global address was computed, or the compiler repeats that for each access.
template <class Element>
LK_HOST_DEVICE Element* materialize_address(Element* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// The dynamic shared memory of this launch.
template <class T>
LK_HOST_DEVICE T* get_shared_memory() {
  extern __shared__ __align__(16) unsigned char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
}

}  // namespace lk

// `generate_source` in lagkernels/ops/common/cuda_driver.py ends each module with this.
#define LK_DEFINE_KERNEL(name, Kernel)                                                        \
  extern "C" __global__ __launch_bounds__(Kernel::kMaxThreads, Kernel::kMinBlocks) void name( \
      const __grid_constant__ Kernel::Arguments arguments) {                                  \
    Kernel{arguments}.run();                                                                  \
  }
#endif
