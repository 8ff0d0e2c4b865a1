// The ridge kernel with its CUDA traits, on host threads. Each case prints its number of mismatched
// entries and its maximum residual in machine epsilons.
#include <cstdio>
#include <random>

#include "host_thread_group.h"
#include "ridge/task.h"

using namespace lk;

template <class T>
void launch_ridge(const RidgeArgs& args, int thread_count, int column_count) {
  const Index size =
      Cholesky<ScalarTraits<T>>::get_workspace_size(args.feature_count, column_count);
  launch_on_host<T>(args.get_system_count(), thread_count, size,
                    [&](HostThreadGroup group, Index system, T* memory) {
                      RidgeTask<ScalarTraits<T>>(args, system, memory, column_count).run(group);
                    });
}

// The second gram has two equal columns and its first alpha is 0, so that system is singular. Its
// second alpha is small enough for the probe to run.
template <class T>
void check_solutions(int F, int H, int thread_count, int column_count) {
  constexpr int kGrams = 2, A = 2, kSingularSystem = 2;
  std::mt19937 generator(F);
  auto generate_uniform = [&](int size) {
    std::vector<T> values(size);
    for (T& value : values) value = std::uniform_real_distribution<T>(-1, 1)(generator);
    return values;
  };
  std::vector<T> gram(kGrams * F * F), rhs = generate_uniform(kGrams * F * H),
                                       grad = generate_uniform(kGrams * A * F * H);
  for (int g = 0; g < kGrams; g++) {
    for (int n = 0; n < 3 * F; n++) {
      std::vector<T> x = generate_uniform(F);
      if (g == 1) x[0] = F > 1 ? x[F - 1] : 0;
      for (int i = 0; i < F * F; i++) gram[g * F * F + i] += x[i / F] * x[i % F] / F;
    }
  }
  std::vector<T> alphas = {0.5, 0, 0, sizeof(T) == 8 ? 1e-5 : 2e-3};
  std::vector<T> out(grad.size()), interleaved_out(out.size()), z(out.size());
  std::vector<T> factors(kGrams * A * F * (F + 1) / 2);
  const RidgeSizes sizes{kGrams, A, F, H, true, sizeof(T) == 8 ? Dtype::float64 : Dtype::float32};
  launch_ridge<T>({sizes, gram.data(), rhs.data(), alphas.data(), out.data(),
                   interleaved_out.data(), factors.data()},
                  thread_count, column_count);
  launch_ridge<T>({sizes, nullptr, grad.data(), nullptr, nullptr, z.data(), factors.data()},
                  thread_count, column_count);

  double max_residual = 0;
  int mismatch_count = 0;
  for (int s = 0; s < kGrams * A; s++) {
    const int g = s / A;
    auto get_index = [&](int i, int h) { return ((g * F + i) * A + s % A) * H + h; };
    // Relative to the solution, as the matrix has a norm of about 1.
    auto compute_residual = [&](const std::vector<T>& x, int i, int h, double expected) {
      double sum = alphas[s] * double(x[get_index(i, h)]) - expected, size = 1;
      for (int k = 0; k < F; k++) {
        sum += gram[(g * F + i) * F + k] * double(x[get_index(k, h)]);
        size = std::max<double>(size, std::abs(x[get_index(k, h)]));
      }
      return std::abs(sum) / size;
    };
    for (int e = 0; e < F * H; e++) {
      const int i = e / H, h = e % H;
      const double forward_residual = compute_residual(interleaved_out, i, h, rhs[g * F * H + e]);
      const double backward_residual = compute_residual(z, i, h, grad[s * F * H + e]);
      if (s == kSingularSystem) {
        mismatch_count += !std::isnan(out[s * F * H + e]) || !std::isnan(z[get_index(i, h)]);
      } else {
        mismatch_count += out[s * F * H + e] != interleaved_out[get_index(i, h)] ||
                          std::isnan(forward_residual + backward_residual);
        max_residual = std::max({max_residual, forward_residual, backward_residual});
      }
    }
  }
  std::printf("%d %g\n", mismatch_count, max_residual / std::numeric_limits<T>::epsilon());
}

int main() {
  // F, H, threads, columns: with fewer threads than columns, and more; H in one part and several.
  constexpr int kCases[][4] = {{1, 1, 3, 1},   {8, 8, 8, 8},    {9, 21, 5, 13},
                               {30, 3, 32, 3}, {45, 24, 7, 24}, {139, 9, 4, 8}};
  for (const auto& [F, H, thread_count, column_count] : kCases) {
    check_solutions<float>(F, H, thread_count, column_count);
    check_solutions<double>(F, H, thread_count, column_count);
  }
  // The shared memory bytes of the largest systems that lagkernels/ops/ridge/problem.py accepts.
  std::printf(
      "%td\n",
      std::max(4 * Cholesky<ScalarTraits<float>>::get_workspace_size(MAX_FEATURES_FLOAT32, 24),
               8 * Cholesky<ScalarTraits<double>>::get_workspace_size(MAX_FEATURES_FLOAT64, 24)));
}
