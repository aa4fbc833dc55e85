// What an engine is: given a problem and a device, it answers with a step or a reason.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "blockscale/handle.hpp"
#include "problem/problem.hpp"

namespace blockscale {

// Units of a step's work, and how many of them took its fast path.
struct Tally {
  uint64_t fast = 0;
  uint64_t all = 0;
};

// One call's memory and stream.
struct Call {
  void* const* buffers;  // By slot.
  uint8_t* scratch;      // Step::scratch_bytes, aligned to 256, with any contents.
  void* stream;
  Tally* tallies;  // Step::tally_count of them, on the device, all of which the step writes.
};

// A solved problem. `run` changes no shared state, and throws Failure.
struct Step {
  std::string route;
  int64_t scratch_bytes = 0;
  std::function<void(const Call&)> run;
  int tally_count = 0;
  bool quantizes_input = false;   // It reads the matmul's a_source, whose problem need not run.
  bool quantizes_output = false;  // It writes the matmul's c_target, and the next need not run.
};

struct Declined {
  std::string reason;
};

using Answer = std::variant<Step, Declined>;

struct Engine {
  std::string_view name;
  Answer (*plan)(const Problem& problem, const Device& device);
};

// Best first.
std::span<const Engine> engines();

// The step of an engine that needs no scratch memory: run(problem with its buffers bound).
template <class SomeProblem, class Run>
Step host_step(std::string route, const SomeProblem& problem, Run run) {
  return {std::move(route), 0,
          [problem, run](const Call& call) { run(bind_buffers(problem, call.buffers)); }};
}

}  // namespace blockscale
