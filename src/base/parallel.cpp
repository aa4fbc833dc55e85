#include "base/parallel.hpp"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>

#include "base/failure.hpp"
#include "blockscale/settings.hpp"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace blockscale {
namespace {

#ifdef __x86_64__
constexpr uint64_t kDefaultFloatMode = 0x1f80;
uint64_t read_float_mode() { return _mm_getcsr(); }
void write_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kDefaultFloatMode = 0;
uint64_t read_float_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void write_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "blockscale needs x86-64 or AArch64"
#endif

constexpr int kMaxThreads = 1024;
std::atomic<int> chosen_threads{0};

// GNU OpenMP's pool does not survive fork(): a child that used it would wait for ever.
std::atomic<bool> is_forked_child{false};
[[maybe_unused]] const int fork_watch =
    pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

}  // namespace

DefaultFloatMode::DefaultFloatMode() : saved_(read_float_mode()) {
  write_float_mode(kDefaultFloatMode);
}

DefaultFloatMode::~DefaultFloatMode() { write_float_mode(saved_); }

Error set_num_threads(int count) {
  if (count < 1 || count > kMaxThreads) {
    return {ErrorCode::INVALID_VALUE,
            concat("the thread count is ", count, "; expected 1 to ", kMaxThreads)};
  }
  chosen_threads = count;
  return {};
}

int get_num_threads() {
  if (is_forked_child) return 1;
  const int chosen = chosen_threads;
  return chosen > 0 ? chosen : omp_get_max_threads();
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  const auto work = [&] {
    const DefaultFloatMode mode;
    try {
      for (int64_t index = next++; index < count && !failed; index = next++) task(index);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  // The team keeps one size, since GNU OpenMP ends the threads that a smaller team leaves out.
  const int threads = count > 1 ? get_num_threads() : 1;
  if (threads == 1) {
    work();
  } else {
#pragma omp parallel num_threads(threads)
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace blockscale
