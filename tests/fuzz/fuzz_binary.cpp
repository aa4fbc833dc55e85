#include "exercise.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  blockscale::graph::Graph graph;
  if (blockscale::fuzz::passes(graph.from_binary({data, data + size})))
    blockscale::fuzz::exercise(graph);
  return 0;
}
