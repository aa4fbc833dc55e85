// Prints the peak rate of the vector units, in operations a second over all threads: BF16 dot
// products where the processor has them, else FP32 multiply-adds. AMX is not measured.
#include <omp.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <iostream>

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace {

#ifdef __AVX512F__
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vector = float __attribute__((vector_size(4 * kLanes)));

#ifdef __AVX512BF16__
constexpr int kOperations = 4 * kLanes;
Vector multiply_add(Vector sum, Vector factor) {
  return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(factor),
                          reinterpret_cast<__m512bh>(factor));
}
#else
constexpr int kOperations = 2 * kLanes;
Vector multiply_add(Vector sum, Vector factor) { return sum * factor + factor; }
#endif

constexpr int kChains = 14;  // Independent sums, to cover the units' latency.
constexpr int kSteps = 10'000'000;
volatile float opaque = 0.3F;

void spin() {
  const Vector factor = Vector{} + opaque;
  std::array<Vector, kChains> sums;
  for (Vector& sum : sums) sum = Vector{} + opaque;
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 16
    for (Vector& sum : sums) sum = multiply_add(sum, factor);
  }
  Vector total{};
  for (const Vector& sum : sums) total += sum;
  [[maybe_unused]] const volatile float kept = total[0];
}

}  // namespace

int main() {
  double best = 0;
  for (int trial = 0; trial < 5; ++trial) {
    const auto start = std::chrono::steady_clock::now();
#pragma omp parallel
    spin();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best,
                    double{kOperations} * kChains * kSteps * omp_get_max_threads() / time.count());
  }
  std::cout << best << '\n';
}
