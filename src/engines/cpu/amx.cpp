#include "engines/cpu/amx.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstring>

namespace blockscale::cpu {
namespace {

constexpr int kSide = 16;  // A tile register holds this many rows of this many words.

struct alignas(64) TileConfig {
  uint8_t palette = 0;
  std::array<uint8_t, 15> reserved{};
  std::array<uint16_t, 16> row_bytes{};
  std::array<uint8_t, 16> rows{};
};

// Other libraries share our threads and set their own shapes, so look before each use.
__attribute__((target("amx-tile"))) void configure_tiles() {
  static constexpr TileConfig kWanted{
      1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  TileConfig current;
  // GCC 12's intrinsics tell the compiler of only the first 8 bytes.
  asm volatile("sttilecfg %0" : "=m"(current));
  if (std::memcmp(&current, &kWanted, sizeof current) != 0)
    asm volatile("ldtilecfg %0" : : "m"(kWanted));
}

// Registers 0 to 3 hold the sums, 4 and 5 the halves of a, 6 and 7 those of b.
__attribute__((target("amx-tile,amx-bf16"))) void multiply(int rows, int words, const Word* a,
                                                           int64_t a_pitch, const Word* b, float* c,
                                                           int64_t c_pitch, bool accumulate) {
  constexpr int64_t kPanelBytes = sizeof(Word) * 2 * kSide;
  const int64_t a_bytes = a_pitch * 4;
  const int64_t c_bytes = c_pitch * 4;
  float* lower = c + kSide * c_pitch;
  configure_tiles();
  if (accumulate) {
    _tile_loadd(0, c, c_bytes);
    _tile_loadd(1, c + kSide, c_bytes);
    _tile_loadd(2, lower, c_bytes);
    _tile_loadd(3, lower + kSide, c_bytes);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int k = 0; k < words; k += kSide, a += kSide, b += int64_t{2} * kSide * kSide) {
    _tile_loadd(4, a, a_bytes);
    _tile_stream_loadd(6, b, kPanelBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_stream_loadd(7, b + kSide, kPanelBytes);
    _tile_dpbf16ps(1, 4, 7);
    if (rows <= kSide) continue;
    _tile_loadd(5, a + kSide * a_pitch, a_bytes);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, c, c_bytes);
  _tile_stored(1, c + kSide, c_bytes);
  _tile_stored(2, lower, c_bytes);
  _tile_stored(3, lower + kSide, c_bytes);
}

}  // namespace

std::optional<Microkernel> amx_microkernel() {
  constexpr unsigned kTileAndBf16 = (1U << 24) | (1U << 22);
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  if ((features & kTileAndBf16) != kTileAndBf16 ||
      syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0)
    return std::nullopt;
  return Microkernel{2, 2 * kSide, 2 * kSide, kSide, multiply};
}

}  // namespace blockscale::cpu
#else
std::optional<blockscale::cpu::Microkernel> blockscale::cpu::amx_microkernel() {
  return std::nullopt;
}
#endif
