#include "engines/cuda/route_choice.hpp"

namespace blockscale::cuda {

std::vector<RouteKind> rank_routes(const MatmulProblem& problem, const DeviceInfo&) {
  using enum RouteKind;
  if (problem.is_grouped()) return {kFused};
  if (std::min(problem.m(), problem.n()) > 128) return {kFold, kFused, kFusedSwapped, kWidened};
  return {kFused, kFusedSwapped, kFold, kWidened};
}

}  // namespace blockscale::cuda
