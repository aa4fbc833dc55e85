// The Python suite checks every code against ml_dtypes. These are the cases that can be read.
#include <gtest/gtest.h>

#include <array>

#include "blockscale/formats.hpp"
#include "blockscale/plan.hpp"
#include "format/packing.hpp"
#include "format/scale_rules.hpp"

namespace blockscale {
namespace {

constexpr TypeInfo kE4m3 = type_info(DataType::FP8_E4M3);
constexpr TypeInfo kE2m1 = type_info(DataType::FP4_E2M1);

static_assert(decode(kE4m3, 0x7e) == 448 && encode(kE2m1, 2.5F) == 4, "the codec is constexpr");

TEST(Format, Fp4HoldsEightMagnitudes) {
  constexpr std::array kValues{0.F, 0.5F, 1.F, 1.5F, 2.F, 3.F, 4.F, 6.F};
  for (uint32_t code = 0; code < kValues.size(); ++code) {
    EXPECT_EQ(decode(kE2m1, code), kValues[code]);
    EXPECT_EQ(encode(kE2m1, -kValues[code]), code + 8);
  }
}

TEST(Format, Fp6PacksLowestBitFirst) {
  std::array<uint8_t, 3> bytes{0xff, 0xff, 0};
  constexpr std::array<uint32_t, 4> kCodes{1, 2, 3, 0x3f};
  for (int at = 0; at < 4; ++at) store_code(bytes.data(), at, 6, kCodes[at]);
  EXPECT_EQ(bytes, (std::array<uint8_t, 3>{0x81, 0x30, 0xfc}));
  for (int at = 0; at < 4; ++at) EXPECT_EQ(load_code(bytes.data() + 3, at - 4, 6), kCodes[at]);
}

TEST(Format, TheFourRulesDiffer) {
  using Bytes = std::array<uint32_t, 4>;
  const auto rceil_floor_even_ceil = [](const TypeInfo& element, float amax) {
    Bytes bytes{};
    for (size_t rule = 0; rule < bytes.size(); ++rule) {
      bytes[rule] = power_of_two_scale(element, static_cast<ScaleRule>(rule), bits_of(amax)).code;
    }
    return bytes;
  };
  EXPECT_EQ(rceil_floor_even_ceil(kE4m3, 448), (Bytes{127, 127, 127, 128}));
  EXPECT_EQ(rceil_floor_even_ceil(kE4m3, 460), (Bytes{128, 127, 127, 128}));
  EXPECT_EQ(rceil_floor_even_ceil(kE4m3, 500), (Bytes{128, 127, 128, 128}));
  EXPECT_EQ(rceil_floor_even_ceil(kE2m1, 6.5F), (Bytes{128, 127, 127, 128}));
}

TEST(Format, AnInvalidGlobalScaleMakesNan) {
  for (const float global : {0.F, -1.F, float_of(kInfinityBits), float_of(kNanBits)}) {
    EXPECT_EQ(two_level_scale(kE2m1, bits_of(1), global).code, 0x7fU);
  }
}

TEST(Format, NamesAndIds) {
  EXPECT_EQ(find_format("mxfp8").value_or(Format{}).element, DataType::FP8_E4M3);
  EXPECT_FALSE(find_format("mxfp5"));
  EXPECT_EQ(from_string<PointwiseMode>("max_op"), PointwiseMode::MAX);
  EXPECT_EQ(static_cast<int>(PointwiseMode::TANH_FWD), 47);
  EXPECT_EQ(engine_id("HIPBLASLT_ENGINE"), 8768140637164053035);
}

}  // namespace
}  // namespace blockscale
