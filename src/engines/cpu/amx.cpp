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
  // These operands tell the compiler of all 64 bytes, which not every compiler's intrinsics do.
  asm volatile("sttilecfg %0" : "=m"(current));
  if (std::memcmp(&current, &kWanted, sizeof current) != 0)
    asm volatile("ldtilecfg %0" : : "m"(kWanted));
}

// Registers 0 to 3 hold the sums, 4 and 5 the halves of the strip, 6 and 7 those of the panel.
template <bool kIsTall, bool kIsWide>
__attribute__((target("amx-tile,amx-bf16"))) void multiply_panel(const Products& p,
                                                                 const Word* panel, float* c,
                                                                 Lookahead& lookahead) {
  constexpr int64_t kStripBytes = 4 * kStripPitch;
  const int64_t width = p.width;
  const int64_t c_bytes = 4 * p.sums_pitch;
  float* lower = c + kSide * p.sums_pitch;
  if (p.accumulates) {
    _tile_loadd(0, c, c_bytes);
    if (kIsWide) _tile_loadd(1, c + kSide, c_bytes);
    if (kIsTall) _tile_loadd(2, lower, c_bytes);
    if (kIsTall && kIsWide) _tile_loadd(3, lower + kSide, c_bytes);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  const auto steps = ceil_div(p.columns, width) * p.words / kSide;
  const auto lines =
      static_cast<int>(2 * ceil_div(lookahead.rows * (lookahead.row_bytes / 64 + 1), steps));
  const Word* end = p.strip + p.words;
  for (const Word* strip = p.strip; strip != end; strip += kSide, panel += kSide * width) {
    lookahead.ask(lines);
    _tile_loadd(4, strip, kStripBytes);
    _tile_stream_loadd(6, panel, 4 * width);
    _tile_dpbf16ps(0, 4, 6);
    if (kIsTall) {
      _tile_loadd(5, strip + kSide * kStripPitch, kStripBytes);
      _tile_dpbf16ps(2, 5, 6);
    }
    if (!kIsWide) continue;
    _tile_stream_loadd(7, panel + kSide, 4 * width);
    _tile_dpbf16ps(1, 4, 7);
    if (kIsTall) _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, c, c_bytes);
  if (kIsTall) _tile_stored(2, lower, c_bytes);
  if (kIsWide) _tile_stored(1, c + kSide, c_bytes);
  if (kIsTall && kIsWide) _tile_stored(3, lower + kSide, c_bytes);
}

void multiply(const Products& p, Lookahead& lookahead) {
  static constexpr std::array kVariants{multiply_panel<false, false>, multiply_panel<false, true>,
                                        multiply_panel<true, false>, multiply_panel<true, true>};
  configure_tiles();
  const Word* panel = p.panels;
  for (int column = 0; column < p.columns; column += p.width, panel += p.panel_size) {
    kVariants[(p.rows > kSide ? 2 : 0) + (p.columns - column > kSide ? 1 : 0)](
        p, panel, p.sums + column, lookahead);
  }
}

}  // namespace

bool add_amx(Kernels& kernels) {
  constexpr unsigned kTileAndBf16 = (1U << 24) | (1U << 22);
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  if ((features & kTileAndBf16) != kTileAndBf16 ||
      syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0)
    return false;
  Microkernel& kernel = kernels.bf16;
  kernel.rows = 2 * kSide;
  kernel.strip_depth = 512;
  kernel.word_step = kSide;
  kernel.most_sums = 256 * 1024;  // At this rate they must stay in the second cache.
  kernel.multiply = multiply;
  // BF16 tiles hold the integers too, and are faster than vectors that stop for each block's scale.
  kernel.stream_rows = kernels.integer.stream_rows = 4;
  kernels.integer.multiply = nullptr;
  return true;
}

}  // namespace blockscale::cpu
#else
bool blockscale::cpu::add_amx(Kernels&) { return false; }
#endif
