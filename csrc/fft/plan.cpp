#include "fft/plan.h"

#include <limits>
#include <stdexcept>

namespace lk {
namespace {

template <class T>
void fill_twiddles(FftPlan& plan) {
  auto& table = std::get<std::vector<Complex<T>>>(plan.twiddle_tables);
  for (size_t level = 0; level < plan.passes.size(); level++) {
    FftPass& pass = plan.passes[level];
    pass.twiddle_offset = table.size();
    for (Index start = 0; start < plan.size; start += pass.radix * pass.stride) {
      double angle = kRootAngle;
      for (size_t i = 0; i < level; i++) angle = get_child_angle(angle, plan.passes[i], start);
      for (int r = 0; r < pass.radix; r++)
        table.push_back(compute_twiddle<T>(angle, r, pass.radix));
    }
  }
}

// Per point, forward and inverse together.
struct RadixCost {
  int radix;
  double cycles;
};

struct CostModel {
  std::vector<RadixCost> outer, inner, leaf;
  double cache_miss_cycles;  // added for a pass whose block exceeds the L1 cache
};

// Cycles, as measured on Zen 3 with AVX2.
const CostModel kCpuCosts{{{8, 9.2}, {6, 7.2}, {5, 7.0}, {4, 5.5}},
                          {{8, 10.0}, {6, 9.3}, {5, 8.8}, {4, 5.8}, {3, 5.6}},
                          {{8, 14.0}, {6, 11.8}, {5, 12.0}, {4, 8.2}, {3, 8.7}},
                          3};
// Estimated instructions, including 16 for each round trip through shared memory.
const CostModel kThreadBlockCosts{
    {{8, 44}}, {{10, 56}, {8, 52}, {6, 51}, {4, 46}}, {{9, 45}, {8, 41}, {5, 40}, {3, 34}}, 0};
constexpr Index kMaxCachedPoints = 256;

// Branch and bound over the completions of `radices`, whose product is `size`. Inner radices are
// non-increasing.
void search_radices(const CostModel& costs, Index min_points, Index max_points,
                    std::vector<int>& radices, Index size, double cycles, FftChoice& best) {
  if (cycles * min_points >= best.cycles) return;
  for (const RadixCost leaf : costs.leaf) {
    const Index total_size = size * leaf.radix;
    if (total_size < min_points || total_size > max_points) continue;
    double total_cycles = cycles + leaf.cycles;
    Index block_size = total_size;
    for (size_t i = 0; block_size > kMaxCachedPoints; block_size /= radices[i++])
      total_cycles += costs.cache_miss_cycles;
    if (total_cycles * total_size >= best.cycles) continue;
    best = {radices, total_cycles * total_size};
    best.radices.push_back(leaf.radix);
  }
  if (size * 3 >= min_points) return;
  for (const RadixCost inner : costs.inner) {
    if (radices.size() > 1 && inner.radix > radices.back()) continue;
    radices.push_back(inner.radix);
    search_radices(costs, min_points, max_points, radices, size * inner.radix,
                   cycles + inner.cycles, best);
    radices.pop_back();
  }
}

FftChoice choose_radices(const CostModel& costs, Index min_points, Index max_points) {
  FftChoice best{{}, std::numeric_limits<double>::infinity()};
  std::vector<int> radices;
  for (const RadixCost outer : costs.outer) {
    radices = {outer.radix};
    search_radices(costs, min_points, max_points, radices, outer.radix, outer.cycles, best);
  }
  if (best.radices.empty()) throw std::invalid_argument("the FFT does not fit in shared memory");
  return best;
}

}  // namespace

FftPlan::FftPlan(const std::vector<int>& radices, bool is_float64) : size(1) {
  for (int radix : radices) size *= radix;
  Index stride = size;
  for (int radix : radices) passes.push_back({radix, stride /= radix, 0});
  is_float64 ? fill_twiddles<double>(*this) : fill_twiddles<float>(*this);
}

FftChoice choose_cpu_fft(Index min_points) {
  return choose_radices(kCpuCosts, min_points, std::numeric_limits<Index>::max());
}

std::vector<int> choose_block_fft(Index min_points, Index max_points) {
  return choose_radices(kThreadBlockCosts, min_points, max_points).radices;
}

}  // namespace lk
