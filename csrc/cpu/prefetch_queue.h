// Incremental software prefetching.
//
// A tile is loaded and stored in bursts, and the memory bus is idle during the arithmetic between
// them. Prefetching a few cache lines after each pass overlaps the two.
#pragma once

#include <algorithm>
#include <utility>

#include "common/types.h"

namespace lk {

class PrefetchQueue {
 public:
  // Enqueues `row_count` ranges of `bytes` each, `row_stride` bytes apart. Holds at most 4 regions.
  void add_region(const char* start, Index row_count, Index bytes, Index row_stride) {
    if (row_stride == bytes) bytes *= std::exchange(row_count, 1);
    regions_[region_count_++] = {start, row_count, bytes, row_stride};
  }

  void prefetch_bytes(Index bytes) {
    while (region_index_ < region_count_ && bytes > 0) {
      Region& region = regions_[region_index_];
      const Index end = std::min(region.bytes, row_offset_ + bytes);
      bytes -= end - row_offset_;
      for (; row_offset_ < end; row_offset_ += kCacheLineBytes)
        __builtin_prefetch(region.start + row_offset_);
      if (row_offset_ < region.bytes) return;
      advance_row(region);
    }
  }

  // Dequeues up to `bytes` of one range, which the caller prefetches, and returns their address.
  // Returns null if the queue is empty, or if its ranges are shorter and were prefetched here.
  const char* dequeue_bytes(Index bytes) {
    if (region_index_ == region_count_) return nullptr;
    Region& region = regions_[region_index_];
    if (region.bytes < bytes) {
      prefetch_bytes(bytes);
      return nullptr;
    }
    const char* start = region.start + row_offset_;
    if ((row_offset_ += bytes) >= region.bytes) advance_row(region);
    return start;
  }

 private:
  struct Region {
    const char* start;
    Index row_count, bytes, row_stride;
  };

  void advance_row(Region& region) {
    row_offset_ = 0;
    region.start += region.row_stride;
    if (--region.row_count == 0) region_index_++;
  }

  Region regions_[4];
  unsigned region_count_ = 0, region_index_ = 0;
  Index row_offset_ = 0;
};

}  // namespace lk
