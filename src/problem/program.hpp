// A whole graph as engines and the runtime see it: problems in order, over numbered buffers.
#pragma once

#include <string>
#include <vector>

#include "problem/problem.hpp"

namespace blockscale {

struct Slot {
  int64_t uid = 0;
  std::string name;
  DataType type = DataType::NOT_SET;
  std::vector<int64_t> dims;
  std::vector<int64_t> strides;
  int alignment = 1;
  bool is_output = false;
  bool is_in_workspace = false;
  // The first and last problems that touch the buffer.
  size_t first_use = 0;
  size_t last_use = 0;
  bool has_only_pointwise_uses = true;
};

struct Program {
  std::vector<Slot> slots;
  std::vector<Problem> problems;
};

}  // namespace blockscale
