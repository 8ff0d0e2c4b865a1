// One task of a ridge call: a thread group loads its systems, adds alpha to the diagonal, factors,
// solves and stores.
#pragma once

#include "ridge/arguments.h"
#include "ridge/cholesky.h"

namespace lk {

// The traits on a GPU: one system per thread block, and one column per thread.
template <class T>
struct ScalarTraits {
  using Real = T;
  using Value = T;
  using Register = T;
  static constexpr int kPanelRows = 8, kRegisters = 1, kStripColumns = 8;

  static LK_HOST_DEVICE bool is_any_true(bool condition) { return condition; }
  static LK_HOST_DEVICE T compute_rsqrt(T value) {
#ifdef __CUDACC__
    return rsqrt(value);
#else
    return 1 / std::sqrt(value);
#endif
  }
};

template <class Traits>
class RidgeTask {
  using Factorization = Cholesky<Traits>;
  using Real = typename Traits::Real;
  using Value = typename Traits::Value;
  static constexpr int C = Factorization::C, kSlabColumns = Factorization::kSlabColumns;

 public:
  static constexpr int kSystemsPerTask = sizeof(Value) / sizeof(Real);

  // `memory` holds Cholesky<Traits>::get_workspace_size(feature_count, column_count) Values.
  LK_HOST_DEVICE RidgeTask(const RidgeArgs& args, Index task, Value* memory, int column_count)
      : args_(args),
        task_(task),
        cholesky_(memory, args.feature_count),
        column_count_(column_count) {}

  template <class ThreadGroup>
  LK_HOST_DEVICE void run(const ThreadGroup& group) const {
    for_each_index(group, 0, cholesky_.get_slab_count(), [&](int slab) LK_LAMBDA {
      args_.gram ? load_gram(slab * kSlabColumns) : load_factor(slab * kSlabColumns);
    });
    args_.gram ? cholesky_.factor_matrix(group) : group.synchronize();
    if (args_.gram && args_.factors) {
      for_each_index(group, 0, cholesky_.get_slab_count(),
                     [&](int slab) LK_LAMBDA { store_factor(slab * kSlabColumns); });
    }
    for (Index first = 0; first < args_.target_count; first += column_count_) {
      const int count =
          args_.target_count - first < column_count_ ? args_.target_count - first : column_count_;
      const int slab_count = ceil_div(count, kSlabColumns);
      for_each_index(group, 0, slab_count,
                     [&](int slab) LK_LAMBDA { load_rhs(first, slab * kSlabColumns); });
      cholesky_.solve_in_place(group, slab_count);
      for_each_index(group, 0, slab_count,
                     [&](int slab) LK_LAMBDA { store_solution(first, slab * kSlabColumns); });
    }
  }

 private:
  // The address of each system's data in one tensor.
  struct SystemPointers {
    Real* data[kSystemsPerTask];

    LK_HOST_DEVICE Value load_value(Index i) const {
      if constexpr (kSystemsPerTask == 1) {
        return data[0][i];
      } else {
        Value value;
        LK_UNROLL for (int lane = 0; lane < kSystemsPerTask; lane++) value[lane] = data[lane][i];
        return value;
      }
    }

    LK_HOST_DEVICE void store_value(Index i, Value value) const {
      if constexpr (kSystemsPerTask == 1) {
        data[0][i] = value;
      } else {
        LK_UNROLL for (int lane = 0; lane < kSystemsPerTask; lane++) data[lane][i] = value[lane];
      }
    }
  };

  // Each system starts at get_offset(system). Unused lanes repeat the last system.
  template <class GetOffset>
  LK_HOST_DEVICE SystemPointers get_system_pointers(void* tensor, GetOffset get_offset) const {
    SystemPointers pointers;
    LK_UNROLL for (int lane = 0; lane < kSystemsPerTask; lane++) {
      const Index system = std::min(task_ * kSystemsPerTask + lane, args_.get_system_count() - 1);
      pointers.data[lane] = static_cast<Real*>(tensor) + get_offset(system);
    }
    return pointers;
  }

  // Calls set_value(i, c, get_value(i, c)) for rows [first, end) and the first `width` columns of a
  // slab. In a full-width slab each row is loaded before it is stored, so that it vectorizes.
  template <class GetValue, class SetValue>
  static LK_HOST_DEVICE void copy_slab(int first, int end, Index width, GetValue get_value,
                                       SetValue set_value) {
    if (width >= kSlabColumns) {
      for (int i = first; i < end; i++) {
        Value row[kSlabColumns];
        LK_UNROLL for (int c = 0; c < kSlabColumns; c++) row[c] = get_value(i, c);
        LK_UNROLL for (int c = 0; c < kSlabColumns; c++) set_value(i, c, row[c]);
      }
    } else {
      for (int c = 0; c < width; c++) {
        for (int i = first; i < end; i++) set_value(i, c, get_value(i, c));
      }
    }
  }

  // Sets `height` rows of `slab` to get_value(i, c) inside the tensor, and to zero outside it.
  template <class GetValue>
  LK_HOST_DEVICE void fill_slab(Value* slab, int height, Index width, GetValue get_value) const {
    const int row_count = height < args_.feature_count ? height : args_.feature_count;
    auto set_value = [=](int i, int c, Value value) LK_LAMBDA { slab[Index(i) * C + c] = value; };
    copy_slab(
        width < kSlabColumns ? 0 : row_count, height, kSlabColumns,
        [](int, int) LK_LAMBDA { return Value{}; }, set_value);
    copy_slab(0, row_count, width, get_value, set_value);
  }

  static LK_HOST_DEVICE auto create_slab_reader(const Value* slab) {
    return [=](int i, int c) LK_LAMBDA { return slab[Index(i) * C + c]; };
  }

  // Averages both triangles, so that a NaN in either is detected and the gradient is symmetric.
  LK_HOST_DEVICE void load_gram(int j) const {
    const Index F = args_.feature_count, A = args_.penalty_count;
    const SystemPointers gram =
        get_system_pointers(args_.gram, [&](Index s) LK_LAMBDA { return s / A * F * F; });
    Value* slab = cholesky_.get_column(j);
    fill_slab(slab, cholesky_.get_column_height(j), F - j, [&](int i, int c) LK_LAMBDA {
      return gram.load_value(i * F + j + c) * Real(0.5) +
             gram.load_value((j + c) * F + i) * Real(0.5);
    });
    const Value alpha = get_system_pointers(args_.alphas, [&](Index s) LK_LAMBDA {
                          return args_.has_alphas_per_gram ? s : s % A;
                        }).load_value(0);
    for (int c = 0; c < kSlabColumns && j + c < cholesky_.get_row_count(); c++) {
      Value& entry = slab[(j + c) * C + c];
      cholesky_.get_diagonal_copy(j + c) = entry += j + c < F ? alpha : Value{} + 1;
    }
  }

  LK_HOST_DEVICE SystemPointers get_factor_pointers() const {
    return get_system_pointers(args_.factors, [&](Index s) LK_LAMBDA {
      return s * get_packed_index(args_.feature_count, args_.feature_count);
    });
  }

  LK_HOST_DEVICE Index get_packed_index(Index i, int j) const {
    return i * args_.feature_count - i * (i + 1) / 2 + j;
  }

  // Below the diagonal this reads the end of the row above, which nothing uses.
  LK_HOST_DEVICE void load_factor(int j) const {
    const SystemPointers source = get_factor_pointers();
    fill_slab(cholesky_.get_column(j), cholesky_.get_column_height(j), args_.feature_count - j,
              [&](int i, int c)
                  LK_LAMBDA { return source.load_value(get_packed_index(i, j) + c); });
  }

  LK_HOST_DEVICE void store_factor(int j) const {
    const SystemPointers destination = get_factor_pointers();
    const auto get_value = create_slab_reader(cholesky_.get_column(j));
    auto set_value = [&](int i, int c, Value value)
                         LK_LAMBDA { destination.store_value(get_packed_index(i, j) + c, value); };
    copy_slab(0, j, args_.feature_count - j, get_value, set_value);
    for (int c = 0; c < kSlabColumns && j + c < args_.feature_count; c++) {
      for (int i = j; i <= j + c; i++) set_value(i, c, get_value(i, c));
    }
  }

  LK_HOST_DEVICE void load_rhs(Index first, int h) const {
    const Index F = args_.feature_count, H = args_.target_count,
                systems_per_rhs = args_.gram ? args_.penalty_count : 1;
    const SystemPointers rhs = get_system_pointers(
        args_.rhs, [&](Index s) LK_LAMBDA { return s / systems_per_rhs * F * H + first + h; });
    fill_slab(cholesky_.get_rhs_column(h), cholesky_.get_row_count(), H - first - h,
              [&](int i, int c) LK_LAMBDA { return rhs.load_value(i * H + c); });
  }

  LK_HOST_DEVICE void store_solution(Index first, int h) const {
    const Index F = args_.feature_count, H = args_.target_count;
    // The rows of `interleave_count` systems are interleaved.
    auto store_to_tensor = [&](void* tensor, Index interleave_count) LK_LAMBDA {
      const SystemPointers destination = get_system_pointers(tensor, [&](Index s) LK_LAMBDA {
        return (s / interleave_count * F * interleave_count + s % interleave_count) * H + first + h;
      });
      copy_slab(0, F, H - first - h, create_slab_reader(cholesky_.get_rhs_column(h)),
                [&](int i, int c, Value value)
                    LK_LAMBDA { destination.store_value(i * interleave_count * H + c, value); });
    };
    if (args_.out) store_to_tensor(args_.out, 1);
    if (args_.interleaved_out) store_to_tensor(args_.interleaved_out, args_.penalty_count);
  }

  const RidgeArgs& args_;
  const Index task_;
  const Factorization cholesky_;
  const int column_count_;
};

}  // namespace lk
