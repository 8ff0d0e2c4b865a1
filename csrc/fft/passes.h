// The passes of the right-angle FFT (see plan.h) over one tile, on a CPU.
#pragma once

#include "cpu/prefetch_queue.h"
#include "cpu/simd.h"
#include "fft/plan.h"
#include "fft/steps.h"

namespace lk::LK_ISA {

template <class T>
class TileFft {
 public:
  using V = Vec<T>;
  using Point = Complex<V>;
  using Twiddle = Complex<T>;

  explicit TileFft(const FftPlan& plan)
      : passes_(plan.passes.data()),
        leaf_level_(plan.passes.size() - 1),
        twiddles_(plan.get_twiddles<T>()) {}

  // The first forward pass, over the real values produce(slot).
  template <class Produce>
  void run_first_pass(bool has_upper_half, Point* points, Produce produce) const {
    dispatch_radix(OuterRadices{}, passes_[0].radix, [&](auto radix) LK_LAMBDA {
      has_upper_half ? run_outer_forward<radix(), true>(points, produce)
                     : run_outer_forward<radix(), false>(points, produce);
    });
  }

  // The last inverse pass, which calls consume(slot, value) for each real value.
  template <class Consume>
  void run_last_pass(bool has_upper_half, const Point* points, Consume consume) const {
    dispatch_radix(OuterRadices{}, passes_[0].radix, [&](auto radix) LK_LAMBDA {
      has_upper_half ? run_outer_inverse<radix(), true>(points, consume)
                     : run_outer_inverse<radix(), false>(points, consume);
    });
  }

  // Up to two arrays that each pass transforms together. Unused ones are null.
  struct ArrayPair {
    Point *first = nullptr, *second = nullptr;
  };

  // Runs the inner passes of the `forward` arrays, then run_leaf(radix, p, twiddles) for each
  // `radix` points from p, then the inner passes of the `inverse` arrays.
  template <class Leaf>
  void run_inner_passes(ArrayPair forward, ArrayPair inverse, PrefetchQueue& prefetcher,
                        Leaf run_leaf) const {
    run_passes_from(1, 0, forward, inverse, prefetcher, run_leaf);
  }

 private:
  static constexpr Index kPrefetchBytes = sizeof(V) * 2 / 3;  // per point and pass

  // Runs passes `level` and deeper on the parent pass's block at `start`. A block that fits in the
  // L1 cache is processed breadth-first, in long loops, and a larger one depth-first.
  template <class Leaf>
  void run_passes_from(int level, Index start, const ArrayPair& forward, const ArrayPair& inverse,
                       PrefetchQueue& prefetcher, Leaf run_leaf) const {
    constexpr Index kCachedPoints = (20 << 10) / sizeof(Point);
    const FftPass& parent = passes_[level - 1];
    const Index block_size = parent.radix * parent.stride,
                max_points = kCachedPoints / (forward.second ? 2 : 1);
    const Index count =
        block_size <= max_points || level == leaf_level_ ? block_size : parent.stride;
    for (Index p = start; p < start + block_size; p += count) {
      const int end = count <= max_points || level == leaf_level_ ? leaf_level_ : level + 1;
      for (int i = level; i < end; i++)
        dispatch_inner_pass<false>(passes_[i], forward, p, count, prefetcher);
      if (end < leaf_level_) {
        run_passes_from(end, p, forward, inverse, prefetcher, run_leaf);
      } else {
        prefetcher.prefetch_bytes(count * kPrefetchBytes);
        dispatch_radix(LeafRadices{}, passes_[leaf_level_].radix, [&](auto radix) LK_LAMBDA {
          run_leaves(radix, p, p + count, twiddles_ + passes_[leaf_level_].twiddle_offset,
                     run_leaf);
        });
      }
      for (int i = end - 1; i >= level; i--)
        dispatch_inner_pass<true>(passes_[i], inverse, p, count, prefetcher);
    }
  }

  template <class Radix, class Leaf>
  __attribute__((noinline)) static void run_leaves(Radix radix, Index start, Index end,
                                                   const Twiddle* twiddles, Leaf run_leaf) {
    for (Index p = start; p < end; p += radix()) run_leaf(radix, p, twiddles + p);
  }

  template <bool Inverse>
  void dispatch_inner_pass(const FftPass& pass, const ArrayPair& arrays, Index start, Index count,
                           PrefetchQueue& prefetcher) const {
    const Twiddle* twiddles = twiddles_ + pass.twiddle_offset + (start ? start / pass.stride : 0);
    for (Point* points : {arrays.first, arrays.second}) {
      if (!points) continue;
      prefetcher.prefetch_bytes(count * kPrefetchBytes);
      dispatch_radix(InnerRadices{}, pass.radix, [&](auto radix) LK_LAMBDA {
        run_inner_pass<radix(), Inverse>(points + start, count, pass.stride, twiddles);
      });
    }
  }

  template <int R>
  static LK_INLINE void broadcast_twiddles(const Twiddle* twiddles, Point (&w)[R]) {
    LK_UNROLL for (int r = 1; r < R; r++)
        w[r] = {broadcast_scalar(twiddles[r].re), broadcast_scalar(twiddles[r].im)};
  }

  template <int R, bool Inverse>
  __attribute__((noinline)) static void run_inner_pass(Point* __restrict points, Index count,
                                                       Index stride, const Twiddle* twiddles) {
    for (Point* block = points; block < points + count; block += R * stride, twiddles += R) {
      Point w[R];
      broadcast_twiddles(twiddles, w);
      for (Point* x = block; x < block + stride; x++)
        run_inner_butterfly<T, R, Inverse>(x, stride, w);
    }
  }

  template <bool HasUpperHalf>
  static LK_INLINE Index get_slot(Index index, int imaginary) {
    return HasUpperHalf ? 2 * index + imaginary : index;
  }

  template <int R, bool HasUpperHalf, class Produce>
  __attribute__((noinline)) void run_outer_forward(Point* __restrict points,
                                                   Produce produce) const {
    const Index stride = passes_[0].stride;
    Point w[R];
    broadcast_twiddles(twiddles_, w);
    for (Index j = 0; j < stride; j++) {
      run_first_pass_butterfly<T, R, HasUpperHalf>(
          points + j, stride, w, [&](int r, int imaginary) LK_LAMBDA {
            return produce(get_slot<HasUpperHalf>(j * R + r, imaginary));
          });
    }
  }

  template <int R, bool HasUpperHalf, class Consume>
  __attribute__((noinline)) void run_outer_inverse(const Point* __restrict points,
                                                   Consume consume) const {
    const Index stride = passes_[0].stride;
    Point w[R];
    broadcast_twiddles(twiddles_, w);
    for (Index j = 0; j < stride; j++) {
      run_last_pass_butterfly<T, R, HasUpperHalf>(
          points + j, stride, w, [&](int r, int imaginary, V v) LK_LAMBDA {
            consume(get_slot<HasUpperHalf>(j * R + r, imaginary), v);
          });
    }
  }

  const FftPass* passes_;
  int leaf_level_;
  const Twiddle* twiddles_;
};

}  // namespace lk::LK_ISA
