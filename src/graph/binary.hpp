// hipDNN's FlatBuffers form of a graph. Both directions throw Failure.
#pragma once

#include <span>

#include "graph/model.hpp"

namespace blockscale::graph {

// The model is valid, and its tensors have uids. The form holds none of our additions.
std::vector<uint8_t> write_binary(const Model& model);

// Checks the form alone; validate() checks the meaning.
Model read_binary(std::span<const uint8_t> bytes);

}  // namespace blockscale::graph
