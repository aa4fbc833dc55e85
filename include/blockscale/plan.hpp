#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "blockscale/error.hpp"
#include "blockscale/handle.hpp"

namespace blockscale {

// An engine's id is the 64-bit FNV-1a hash of its name, as in hipDNN.
constexpr int64_t engine_id(std::string_view name) {
  if (name.empty()) return 0;
  uint64_t hash = 0xcbf29ce484222325U;
  for (const char c : name) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3U;
  return static_cast<int64_t>(hash);
}

struct DeclinedEngine {
  std::string engine;
  std::string reason;
};

// A tensor for which the caller supplies memory.
struct PlanArgument {
  int64_t uid = 0;
  std::string name;
  bool is_output = false;
  // The tensor lies in [pointer + begin, pointer + end). Only negative strides make begin < 0.
  int64_t begin = 0;
  int64_t end = 0;
};

// A graph compiled for one device. It is immutable, outlives its graph, and runs from many threads
// at once, each with its own workspace. On a GPU it neither allocates nor synchronises.
class BLOCKSCALE_API Plan {
 public:
  struct State;
  explicit Plan(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  const Device& get_device() const;
  const std::string& get_engine() const;
  const std::vector<DeclinedEngine>& get_declined_engines() const;
  // One line a step, for people: the kind of problem and the route that solves it.
  std::vector<std::string> get_steps() const;
  int64_t get_workspace_size() const;
  // In order of rising uid.
  const std::vector<PlanArgument>& get_arguments() const;

  // `pointers` follows get_arguments(). Unlike Graph::execute, this does not ask the driver whether
  // the GPU can reach them.
  Error execute(const Handle& handle, std::span<void* const> pointers, void* workspace) const;

  // After an execute() with this workspace: the share of its folded matmuls' work that ran at full
  // speed rather than block by block; 1 if there are none. Waits for the stream.
  Error get_fast_share(const Handle& handle, const void* workspace, double& share) const;

 private:
  std::shared_ptr<const State> state_;
};

}  // namespace blockscale
