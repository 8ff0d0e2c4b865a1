// Scratch buffers and page prefaulting.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <memory>

#include "cpu/parallel.h"

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace lk {

// Huge pages are usually mapped five times as fast as small ones, but several times slower where a
// hypervisor must back them or the kernel must compact memory. So each large call measures its page
// size, and the next takes the faster.
class PageSizeSelector {
 public:
  bool prefers_huge_pages() const { return seconds_per_byte_[1] <= seconds_per_byte_[0]; }

  void record_time(bool is_huge, double seconds_per_byte) {
    seconds_per_byte_[is_huge] = (seconds_per_byte_[is_huge] + seconds_per_byte) / 2;
    seconds_per_byte_[!is_huge] = seconds_per_byte_[!is_huge] * 0.97;  // so that it is tried again
  }

 private:
  std::atomic<double> seconds_per_byte_[2] = {5e-10, 1e-10};
};

inline PageSizeSelector page_size_selector;

// Call before writing all of a new array. A page fault for every 4 KB can take longer than the
// arithmetic, so this maps the pages in bulk. If madvise fails,
// they are faulted in on demand.
inline void prefault_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes,
                           [[maybe_unused]] int thread_count) {
#ifdef MADV_POPULATE_WRITE
  constexpr Index kMinBytes = 256 << 10, kHugePageBytes = 2 << 20;
  if (data == nullptr || bytes < kMinBytes) return;
  const Index page_bytes = getpagesize();
  char* start = static_cast<char*>(data) + -uintptr_t(data) % page_bytes;
  const Index page_count = (static_cast<char*>(data) + bytes - start) / page_bytes;
  unsigned char residency = 0;
  if (mincore(start + page_count * 3 / 4 * page_bytes, 1, &residency) != 0 || residency & 1) return;
  const bool is_large = bytes >= 2 * kHugePageBytes;
  const bool is_huge = is_large && page_size_selector.prefers_huge_pages();
  if (is_large) madvise(start, page_count * page_bytes, is_huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  const auto start_time = std::chrono::steady_clock::now();
  parallel_for(thread_count, thread_count, [=](Index part, int) {
    const Index first = page_count * part / thread_count,
                end = page_count * (part + 1) / thread_count;
    madvise(start + first * page_bytes, (end - first) * page_bytes, MADV_POPULATE_WRITE);
  });
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_time;
  if (is_large) page_size_selector.record_time(is_huge, elapsed.count() / bytes);
#endif
}

template <class T>
void fill_zeros(T* data, Index count) {
  std::memset(static_cast<void*>(data), 0, count * sizeof(T));
}

// `part_count` uninitialized, cache-line-aligned arrays of `count` elements, such as one per
// thread. Padding between them prevents false sharing through hardware prefetch.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index count, Index part_count = 1)
      : stride_(ceil_div(count * sizeof(T), kCacheLineBytes) * kCacheLineBytes +
                (part_count > 1 ? 8 * kCacheLineBytes : 0)),
        memory_(new char[stride_ * part_count + kCacheLineBytes]) {
    prefault_pages(memory_.get(), stride_ * part_count, 1);
  }

  T* get_part(Index index = 0) const {
    return reinterpret_cast<T*>(memory_.get() + -uintptr_t(memory_.get()) % kCacheLineBytes +
                                index * stride_);
  }

 private:
  Index stride_;
  std::unique_ptr<char[]> memory_;
};

}  // namespace lk
