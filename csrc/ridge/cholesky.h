// A blocked Cholesky factorization UᵀU and its triangular solves, in a thread group's workspace.
//
// Factoring and both substitutions use one operation: subtract a combination of the solved rows
// from a panel of rows, then solve with a small triangle. So the matrix and the right-hand sides
// have one layout, in strips of kStripColumns columns. A thread owns a slab of kSlabColumns
// columns, and processes it in register tiles of kPanelRows rows.
//
// Traits defines:
// - Real: float or double
// - Value: a matrix entry, which is a Real or a vector with one system per lane
// - Register: the consecutive Values in one register; a slab is kRegisters of them wide
// - kPanelRows, kStripColumns, compute_rsqrt(Value) and is_any_true(comparison of Values)
#pragma once

#include "common/thread_group.h"

// On a CPU, one call per solve costs little, and each inlined copy takes seconds to compile.
#ifdef __CUDACC__
#define LK_HOST_NOINLINE LK_HOST_DEVICE
#else
#define LK_HOST_NOINLINE __attribute__((noinline))
#endif

namespace lk {

template <class Traits>
class Cholesky {
 public:
  using Real = typename Traits::Real;
  using Value = typename Traits::Value;
  using Register = typename Traits::Register;
  static constexpr int P = Traits::kPanelRows, R = Traits::kRegisters, C = Traits::kStripColumns;
  static constexpr int kSlabColumns = R * sizeof(Register) / sizeof(Value);
  static_assert(C % P == 0 && C % kSlabColumns == 0 && (C == P || C == kSlabColumns));

  // The caller pads the matrix with the identity, to whole panels.
  static constexpr int get_padded_size(int feature_count) { return ceil_div(feature_count, P) * P; }

  // The workspace size in Values, including `column_count` right-hand sides.
  static constexpr Index get_workspace_size(int feature_count, int column_count) {
    return get_strip_offset(ceil_div(feature_count, C)) +
           ceil_div(column_count, C) * (get_padded_size(feature_count) + 1) * C;
  }

  LK_HOST_DEVICE Cholesky(Value* memory, int feature_count)
      : memory_(memory),
        feature_count_(feature_count),
        row_count_(get_padded_size(feature_count)) {}

  LK_HOST_DEVICE int get_row_count() const { return row_count_; }
  LK_HOST_DEVICE int get_slab_count() const { return ceil_div(row_count_, kSlabColumns); }

  // A column's rows are C apart. The matrix has those down to the end of the diagonal block.
  LK_HOST_DEVICE Value* get_column(int j) const {
    return memory_ + get_strip_offset(unsigned(j) / C) + unsigned(j) % C;
  }
  LK_HOST_DEVICE int get_column_height(int j) const { return get_block_end(j / C * C); }
  LK_HOST_DEVICE Value* get_rhs_column(int h) const {
    return memory_ + get_workspace_size(feature_count_, h / C * C) + h % C;
  }

  // The caller stores a copy of the diagonal here, in an extra row that also offsets consecutive
  // strips to different shared memory banks.
  LK_HOST_DEVICE Value& get_diagonal_copy(int j) const {
    return get_column(j)[(j / C + 1) * C * C];
  }

  // Overwrites the upper triangle with U, with reciprocals on its diagonal. A matrix that is not
  // positive definite gets a NaN, which propagates to its whole solution. The first subtraction is
  // empty, so a barrier precedes all reads, and one follows all writes.
  template <class ThreadGroup>
  LK_HOST_DEVICE void factor_matrix(const ThreadGroup& group) const {
    for (int block = 0; block < row_count_; block += C) {
      for_each_index(group, block / kSlabColumns, get_slab_count(), [&](int slab) LK_LAMBDA {
        subtract_solved_blocks<false>(get_column(slab * kSlabColumns), block);
      });
      group.synchronize();
      if (group.get_thread_index() == 0) factor_diagonal(block);
      group.synchronize();
      for_each_index(group, (block + C) / kSlabColumns, get_slab_count(), [&](int slab) LK_LAMBDA {
        solve_diagonal_block<false>(get_column(slab * kSlabColumns), block);
      });
      group.synchronize();
    }
    if (group.get_thread_index() == 0) set_nan_if_singular();
    group.synchronize();
  }

  // Solves for the first `slab_count` slabs of right-hand sides. Each thread accesses only its own
  // slabs.
  template <class ThreadGroup>
  LK_HOST_NOINLINE void solve_in_place(const ThreadGroup& group, int slab_count) const {
    for (int block = 0; block < row_count_; block += C)
      substitute_block<false>(group, slab_count, block);
    for (int block = (row_count_ - 1) / C * C; block >= 0; block -= C) {
      substitute_block<true>(group, slab_count, block);
    }
  }

 private:
  struct Tile {
    Register values[P][R];
  };

  // Keeps both strips of a product in the L1 cache, and bounds the error of its sum.
  static constexpr int kMaxDepth = 128 / C * C;

  static constexpr Index get_strip_offset(Index strip) {
    return (strip * (strip + 1) / 2 * C + strip) * C;
  }
  LK_HOST_DEVICE int get_block_end(int block) const {
    return block + C < row_count_ ? block + C : row_count_;
  }
  static LK_HOST_DEVICE Register* get_row(Value* slab, int i) {
    return reinterpret_cast<Register*>(slab + i * C);
  }

  static LK_HOST_DEVICE void store_tile(Value* slab, int j, const Tile& tile) {
    LK_UNROLL for (int p = 0; p < P; p++) {
      LK_UNROLL for (int r = 0; r < R; r++) get_row(slab, j + p)[r] = tile.values[p][r];
    }
  }

  // The panel at row j minus rows k in [first, end), weighted by U(k, j), or U(j, k) if IsBackward.
  template <bool IsBackward>
  LK_HOST_DEVICE Tile compute_residual(Value* slab, int j, int first, int end) const {
    Tile tile = {};
    for (int k = first; k < end; k += P) {
      const Value* u = IsBackward ? get_column(k) + j * C : get_column(j) + k * C;
      LK_UNROLL for (int q = 0; q < P; q++) {
        const Register* solved_row = get_row(slab, k) + q * (C / (kSlabColumns / R));
        LK_UNROLL for (int p = 0; p < P; p++) {
          const Value weight = u[IsBackward ? p * C + q : q * C + p];
          LK_UNROLL for (int r = 0; r < R; r++) tile.values[p][r] += weight * solved_row[r];
        }
      }
    }
    LK_UNROLL for (int p = 0; p < P; p++) {
      LK_UNROLL for (int r = 0; r < R; r++) tile.values[p][r] =
          get_row(slab, j + p)[r] - tile.values[p][r];
    }
    return tile;
  }

  // Solves with the triangle at U(j, j).
  template <bool IsBackward>
  LK_HOST_DEVICE void solve_triangle(Tile& tile, int j) const {
    const Value* u = get_column(j) + j * C;
    LK_UNROLL for (int step = 0; step < P; step++) {
      const int q = IsBackward ? P - 1 - step : step;
      LK_UNROLL for (int r = 0; r < R; r++) tile.values[q][r] *= u[q * C + q];
      LK_UNROLL for (int p = 0; p < P; p++) {
        if (IsBackward ? p >= q : p <= q) continue;
        const Value weight = u[IsBackward ? p * C + q : q * C + p];
        LK_UNROLL for (int r = 0; r < R; r++) tile.values[p][r] -= weight * tile.values[q][r];
      }
    }
  }

  // Subtracts the contribution of the solved blocks of C rows from `block`.
  template <bool IsBackward>
  LK_HOST_DEVICE void subtract_solved_blocks(Value* slab, int block) const {
    const int end = IsBackward ? row_count_ : block;
    for (int k = IsBackward ? block + C : 0; k < end; k += kMaxDepth) {
      for (int j = block; j < (C == P ? block + P : get_block_end(block)); j += P) {
        store_tile(
            slab, j,
            compute_residual<IsBackward>(slab, j, k, k + kMaxDepth < end ? k + kMaxDepth : end));
      }
    }
  }

  // Solves within an updated block.
  template <bool IsBackward>
  LK_HOST_DEVICE void solve_diagonal_block(Value* slab, int block) const {
    const int end = C == P ? block + P : get_block_end(block);
    for (int solved_count = 0; solved_count < end - block; solved_count += P) {
      const int j = IsBackward ? end - P - solved_count : block + solved_count;
      Tile tile =
          compute_residual<IsBackward>(slab, j, IsBackward ? j + P : block, IsBackward ? end : j);
      solve_triangle<IsBackward>(tile, j);
      store_tile(slab, j, tile);
    }
  }

  template <bool IsBackward, class ThreadGroup>
  LK_HOST_DEVICE void substitute_block(const ThreadGroup& group, int slab_count, int block) const {
    for_each_index(group, 0, slab_count, [&](int slab) LK_LAMBDA {
      subtract_solved_blocks<IsBackward>(get_rhs_column(slab * kSlabColumns), block);
      solve_diagonal_block<IsBackward>(get_rhs_column(slab * kSlabColumns), block);
    });
  }

  // Factors an updated diagonal block. The entries below the diagonal become undefined.
  LK_HOST_DEVICE void factor_diagonal(int block) const {
    Value* strip = get_column(block);
    for (int j = block; j < get_block_end(block); j += P) {
      if constexpr (C > P) store_tile(strip, j, compute_residual<false>(strip, j, block, j));
      Value *u = get_column(j) + j * C, triangle[P][P];
      for_each_upper_entry([&](int q, int p) LK_LAMBDA { triangle[q][p] = u[q * C + p]; });
      for_each_upper_entry([&](int q, int p) LK_LAMBDA {
        Value entry = triangle[q][p];
        LK_UNROLL for (int k = 0; k < P; k++) {
          if (k < q) entry -= triangle[k][q] * triangle[k][p];
        }
        triangle[q][p] = p == q ? Traits::compute_rsqrt(entry) : entry * triangle[q][q];
      });
      auto store_triangle_entry = [&](int q, int p) LK_LAMBDA { u[q * C + p] = triangle[q][p]; };
      for_each_upper_entry(store_triangle_entry);
      if constexpr (C > P) {
        // Solve the rest of the strip in whole registers, then restore the overwritten triangle.
        Tile tile = compute_residual<false>(strip, j, j, j);
        solve_triangle<false>(tile, j);
        store_tile(strip, j, tile);
        for_each_upper_entry(store_triangle_entry);
      }
    }
  }

  template <class F>
  static LK_HOST_DEVICE void for_each_upper_entry(F f) {
    LK_UNROLL for (int q = 0; q < P; q++) {
      LK_UNROLL for (int p = 0; p < P; p++) {
        if (p >= q) f(q, p);
      }
    }
  }

  // The same singularity test as in lagkernels/ops/ridge/reference.py.
  LK_HOST_DEVICE void set_nan_if_singular() const {
    constexpr Real kSingularThreshold = 8 * std::numeric_limits<Real>::epsilon();
    constexpr Real kSmallPivot = sizeof(Real) == 8 ? 0x1p-13 : 0x1p-6;
    Value max_inverse_pivot{};  // or NaN
    for (int j = 0; j < feature_count_; j++) {
      const Value inverse_root = get_column(j)[j * C],
                  ratio = inverse_root * get_diagonal_copy(j) * inverse_root;
      max_inverse_pivot = (ratio > max_inverse_pivot ? ratio : max_inverse_pivot) + ratio * 0;
    }
    const auto has_small_pivot = max_inverse_pivot * kSmallPivot > 1;
    Value probe_dot = Value{} + 1, squared_norm{};
    if (Traits::is_any_true(has_small_pivot)) {
      auto get_probe = [](Index j)
                           LK_LAMBDA { return Real((j + 1) * (j + 1) * 7919 % 1021) - 510.5f; };
      auto get_scale = [&](int j) LK_LAMBDA {
        return get_diagonal_copy(j) * Traits::compute_rsqrt(get_diagonal_copy(j));
      };
      Value* x = get_rhs_column(0);
      for (int j = 0; j < row_count_; j++) {
        LK_UNROLL for (int r = 0; r < R; r++) get_row(x, j)[r] = Register{};
        if (j < feature_count_) x[j * C] = get_scale(j) * get_probe(j);
      }
      solve_in_place(SingleThreadGroup{}, 1);
      probe_dot = Value{};
      for (int j = 0; j < feature_count_; j++) {
        const Value scaled = get_scale(j) * x[j * C];
        probe_dot += scaled * get_probe(j), squared_norm += scaled * scaled;
      }
    }
    const auto is_nonsingular =
        (max_inverse_pivot * kSingularThreshold < 1) &
        ((has_small_pivot == 0) | (probe_dot > kSingularThreshold * squared_norm));
    *memory_ = is_nonsingular ? *memory_ : Value{} + std::numeric_limits<Real>::quiet_NaN();
  }

  Value* memory_;
  int feature_count_, row_count_;
};

}  // namespace lk
