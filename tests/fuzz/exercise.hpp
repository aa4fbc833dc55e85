// What the fuzzers do with a graph that was read.
#pragma once

#include <algorithm>
#include <blockscale/blockscale.hpp>
#include <cstdlib>
#include <iostream>

namespace blockscale::fuzz {

inline void require(bool holds, const std::string& what) {
  if (holds) return;
  std::cerr << what << '\n';
  std::abort();
}

// Every refusal has a cause of its own.
inline bool passes(const Error& error) {
  require(error != ErrorCode::HIPDNN_BACKEND_ERROR, error.err_msg);
  return error.is_good();
}

// Each of exactly its size, so that AddressSanitizer sees any access outside it.
struct Buffers {
  explicit Buffers(const Plan& plan) : workspace(plan.get_workspace_size()) {
    for (const PlanArgument& argument : plan.get_arguments()) {
      std::vector<uint8_t>& bytes = storage.emplace_back(argument.end - argument.begin);
      std::ranges::generate(bytes, [code = argument.uid % 251]() mutable { return code += 29; });
      by_uid[argument.uid] = bytes.data() - argument.begin;
    }
  }

  std::vector<uint8_t> workspace;
  std::vector<std::vector<uint8_t>> storage;
  std::unordered_map<int64_t, void*> by_uid;
};

inline bool is_small(const graph::Graph& graph, const Plan& plan) {
  constexpr int64_t kMost = 1 << 13;
  return plan.get_workspace_size() <= 16 * kMost &&
         std::ranges::all_of(
             plan.get_arguments(),
             [](const auto& each) { return each.end - each.begin <= 16 * kMost; }) &&
         std::ranges::all_of(graph.getTensorsByUid(),
                             [](const auto& each) { return each.second->get_volume() <= kMost; });
}

// It must survive both stored forms, and run within its buffers.
inline void exercise(graph::Graph& graph) {
  const auto [text, text_error] = graph.to_json();
  const auto [bytes, bytes_error] = graph.to_binary();
  graph::Graph copy;
  if (passes(text_error))
    require(passes(copy.from_json(text)) && copy.to_json().first == text, text);
  if (passes(bytes_error))
    require(passes(copy.from_binary(bytes)) && copy.to_binary().first == bytes, text);
  if (!passes(graph.build(Handle::cpu()))) return;
  if (const std::optional<Plan> plan = graph.get_plan(); plan && is_small(graph, *plan)) {
    Buffers buffers(*plan);
    passes(graph.execute(Handle::cpu(), buffers.by_uid, buffers.workspace.data()));
  }
}

}  // namespace blockscale::fuzz
