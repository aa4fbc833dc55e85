// The named block-scaled formats. Graphs may also pair types and block sizes freely.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "blockscale/types.hpp"

namespace blockscale {

struct Format {
  std::string_view name;
  DataType element;
  DataType scale;
  int32_t block_size;
  bool has_global_scale;
};

inline constexpr std::array<Format, 7> kFormats{{
    {"mxfp8_e4m3", DataType::FP8_E4M3, DataType::FP8_E8M0, 32, false},
    {"mxfp8_e5m2", DataType::FP8_E5M2, DataType::FP8_E8M0, 32, false},
    {"mxfp6_e2m3", DataType::FP6_E2M3, DataType::FP8_E8M0, 32, false},
    {"mxfp6_e3m2", DataType::FP6_E3M2, DataType::FP8_E8M0, 32, false},
    {"mxfp4", DataType::FP4_E2M1, DataType::FP8_E8M0, 32, false},
    {"mxint8", DataType::MXINT8, DataType::FP8_E8M0, 32, false},
    {"nvfp4", DataType::FP4_E2M1, DataType::FP8_E4M3, 16, true},
}};

// "mxfp8" is short for "mxfp8_e4m3".
constexpr std::optional<Format> find_format(std::string_view name) {
  if (name == "mxfp8") name = "mxfp8_e4m3";
  for (const Format& format : kFormats) {
    if (format.name == name) return format;
  }
  return std::nullopt;
}

}  // namespace blockscale
