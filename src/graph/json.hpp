// hipDNN's JSON form of a graph. Both directions throw Failure.
#pragma once

#include <string>

#include "graph/model.hpp"

namespace blockscale::graph {

// The model is valid, and its tensors have uids.
std::string write_json(const Model& model);

// Checks the form alone; validate() checks the meaning.
Model read_json(const std::string& text);

}  // namespace blockscale::graph
