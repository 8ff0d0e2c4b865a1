// A fake libcuda that runs the kernels of emulated_gpu.h on the CPU.
//
// A block's threads are fibers. With USE_THREADS they are host threads, which sanitizers follow.
#undef _FORTIFY_SOURCE  // which forbids a longjmp to another stack

#include <dlfcn.h>
#include <pthread.h>
#include <setjmp.h>
#include <ucontext.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

#include "emulated_gpu.h"

namespace emulator {

__thread unsigned thread_index;
Dimension block_index, block_size, grid_size;
void* shared_memory;

namespace {

constexpr int kMaxThreads = 256, kBlockBarriers = 16;

struct Thread {
  int exchange_parity, flag_parity;
  std::vector<std::pair<void*, const void*>> pending_copies;
} threads[kMaxThreads];

Words exchanged[2][kMaxThreads];
const EmulatedKernel* kernel;
const void* arguments;

#ifdef USE_THREADS
// Two barriers alternate. With one, ThreadSanitizer would order a thread that wakes late after all
// that a faster one has done since, and miss their races.
struct Barrier {
  std::once_flag is_created;
  pthread_barrier_t pair[2];
}* barriers;
__thread uint32_t barrier_parities;

void wait_for_threads(int index, int count) {
  Barrier& barrier = barriers[index];
  std::call_once(barrier.is_created, [&] {
    for (pthread_barrier_t& item : barrier.pair) pthread_barrier_init(&item, nullptr, count);
  });
  pthread_barrier_wait(&barrier.pair[(barrier_parities ^= 1u << index) >> index & 1]);
}

void run_block() {
  std::vector<Barrier> storage(kBlockBarriers + kMaxThreads / 32);
  barriers = storage.data();
  std::vector<std::thread> block;
  for (unsigned i = 0; i < block_size.x; i++) {
    block.emplace_back([i] {
      thread_index = i;
      kernel->run(arguments);
    });
  }
  for (std::thread& thread : block) thread.join();
}
#else
struct Barrier {
  int arrived_count;
  unsigned generation;
} barriers[kBlockBarriers + kMaxThreads / 32];

struct Fiber {
  jmp_buf state;
  bool is_started, is_finished;
  const Barrier* barrier;  // that it waits at, for this generation to end
  unsigned generation;
} fibers[kMaxThreads];
jmp_buf scheduler;

__attribute__((noinline)) void suspend_fiber() {
  if (!_setjmp(fibers[thread_index].state)) _longjmp(scheduler, 1);
}

void wait_for_threads(int index, int count) {
  Barrier& barrier = barriers[index];
  if (++barrier.arrived_count == count) return void(barrier = {0, barrier.generation + 1});
  fibers[thread_index].barrier = &barrier, fibers[thread_index].generation = barrier.generation;
  suspend_fiber();
}

void run_fiber() {
  for (;;) {
    kernel->run(arguments);
    fibers[thread_index].is_finished = true;
    suspend_fiber();
  }
}

// Returns whether the fiber could run.
__attribute__((noinline)) bool resume_fiber(unsigned index) {
  Fiber& fiber = fibers[thread_index = index];
  if (fiber.is_finished || (fiber.barrier && fiber.barrier->generation == fiber.generation))
    return false;
  fiber.barrier = nullptr;
  if (_setjmp(scheduler)) return true;
  if (std::exchange(fiber.is_started, true)) _longjmp(fiber.state, 1);
  constexpr size_t kStackBytes = (128 << 10) + 320;  // not a multiple of the cache's way size
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, run_fiber, 0);
  return setcontext(&context);
}

// Each warp runs as far as it can before the next does, so a missing barrier changes the result.
void run_block() {
  for (unsigned i = 0; i < block_size.x; i++) fibers[i].is_finished = false;
  for (bool has_run = true; has_run;) {
    has_run = false;
    for (unsigned warp = 0; warp < block_size.x; warp += 32) {
      for (bool warp_has_run = true; warp_has_run; has_run |= warp_has_run) {
        warp_has_run = false;
        for (unsigned lane = 0; lane < 32; lane++) warp_has_run |= resume_fiber(warp + lane);
      }
    }
  }
  for (unsigned i = 0; i < block_size.x; i++) {
    if (!fibers[i].is_finished)
      std::fputs("deadlock in an emulated kernel\n", stderr), std::abort();
  }
}
#endif

struct Float16Table {
  float values[1 << 16];
  Float16Table() {
    for (int bits = 0; bits < 1 << 16; bits++) {
      const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
      const float magnitude = exponent == 31 ? (mantissa ? NAN : INFINITY)
                              : exponent     ? std::ldexp(1024 + mantissa, exponent - 25)
                                             : std::ldexp(mantissa, -24);
      values[bits] = bits >> 15 ? -magnitude : magnitude;
    }
  }
} const float16_table;

float get_half(uint32_t word, int half) { return float16_table.values[word >> 16 * half & 0xffff]; }

}  // namespace

float widen_float16(uint16_t bits) { return float16_table.values[bits]; }

uint16_t round_to_float16(double value) {
  const uint64_t bits = lk::cast_bits<uint64_t>(value);
  const uint16_t sign = bits >> 48 & 0x8000;
  const double magnitude = std::fabs(value);
  if (!(magnitude < 65520)) return sign | (std::isnan(value) ? 0x7fff : 0x7c00);
  // Adding a large power of two rounds to a multiple of the unit in the last place.
  const int exponent = std::max(int(bits >> 52 & 2047) - 1023, -14);
  const double shifted = magnitude + lk::cast_bits<double>(uint64_t(exponent + 42 + 1023) << 52);
  return sign | (((exponent + 14) << 10) + uint16_t(lk::cast_bits<uint64_t>(shifted)));
}

uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  const auto compute_half = [&](int half) -> uint32_t {
    return round_to_float16(double(get_half(a, half)) * get_half(b, half) + get_half(c, half));
  };
  return compute_half(0) | compute_half(1) << 16;
}

void wait_at_barrier(int barrier_index, int thread_count) {
  wait_for_threads(barrier_index, thread_count);
}

const Words* exchange_words(const void* words, int byte_count) {
  Words* buffer = exchanged[threads[thread_index].exchange_parity ^= 1];
  std::memcpy(buffer[thread_index], words, byte_count);
  wait_for_threads(kBlockBarriers + thread_index / 32, 32);
  return buffer + thread_index / 32 * 32;
}

int combine_flags(int flag) {
  static int flags[2][kMaxThreads];
  int* buffer = flags[threads[thread_index].flag_parity ^= 1];
  buffer[thread_index] = flag;
  wait_for_threads(0, block_size.x);
  return std::any_of(buffer, buffer + block_size.x, [](int item) { return item; });
}

// The fragment layouts of mma.m16n8k16 in the PTX manual.
void run_mma(const uint32_t (&operands)[6], uint32_t& top, uint32_t& bottom) {
  const Words* lanes = exchange_words(operands, sizeof operands);
  const int row = thread_index % 32 / 4, column = thread_index % 4 * 2;
  float sums[2][2] = {{get_half(top, 0), get_half(top, 1)},
                      {get_half(bottom, 0), get_half(bottom, 1)}};
  LK_UNROLL for (int k = 0; k < 16; k++) {
    LK_UNROLL for (int i = 0; i < 4; i++) {
      sums[i / 2][i % 2] += get_half(lanes[4 * row + k % 8 / 2][i / 2 + k / 8 * 2], k % 2) *
                            get_half(lanes[4 * (column + i % 2) + k % 8 / 2][4 + k / 8], k % 2);
    }
  }
  top = lk::Float16::pack_pair(sums[0][0], sums[0][1]);
  bottom = lk::Float16::pack_pair(sums[1][0], sums[1][1]);
}

// Until the wait the destination holds NaN, so that an early or a late read shows.
void start_copy(void* destination, const void* source) {
  std::memset(destination, 0xff, 16);
  threads[thread_index].pending_copies.emplace_back(destination, source);
}

void wait_for_copies() {
  auto& copies = threads[thread_index].pending_copies;
  for (const auto& [destination, source] : copies) std::memcpy(destination, source, 16);
  copies.clear();
}

}  // namespace emulator

extern "C" {

int runs_kernels = 1;  // see `skip_kernels` in cuda_on_host.py

constexpr int kInvalidValue = 1, kInvalidImage = 200;

int cuLaunchKernel(const EmulatedKernel* function, unsigned block_count, unsigned, unsigned,
                   unsigned thread_count, unsigned, unsigned, unsigned shared_bytes, void*,
                   void** parameters, void**) {
  using namespace emulator;
  if (!block_count || thread_count % 32 || int(thread_count) > function->max_threads ||
      shared_bytes > 227 << 10) {
    return kInvalidValue;
  }
  if (!runs_kernels) return 0;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  kernel = function, arguments = parameters[0];
  grid_size = {block_count}, block_size = {thread_count};
  std::vector<unsigned char> shared(shared_bytes);
  shared_memory = shared.data();
  for (block_index = {0}; block_index.x < block_count; block_index.x++) {
    std::fill(shared.begin(), shared.end(), 0xff);  // NaN
    for (Thread& thread : threads) thread.exchange_parity = thread.flag_parity = 0;
    run_block();
  }
  return 0;
}

// The image is the path of a shared library.
int cuModuleLoadData(void** module, const char* image) {
  return (*module = dlopen(image, RTLD_NOW)) ? 0 : kInvalidImage;
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  return (*function = dlsym(module, name)) ? 0 : kInvalidValue;
}

int cuMemHostAlloc(void** address, size_t byte_count, unsigned) {
  return (*address = std::malloc(byte_count)) ? 0 : kInvalidValue;
}

int cuGetErrorString(int status, const char** message) {
  *message = status == kInvalidImage ? "device kernel image is invalid" : "invalid argument";
  return 0;
}

int cuInit() { return 0; }
int cuDeviceGet() { return 0; }
int cuDevicePrimaryCtxRetain() { return 0; }
int cuCtxPushCurrent_v2() { return 0; }
int cuCtxPopCurrent_v2() { return 0; }
int cuFuncGetAttribute() { return 0; }
int cuFuncSetAttribute() { return 0; }
int cuThreadExchangeStreamCaptureMode() { return 0; }
}
