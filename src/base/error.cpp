#include "blockscale/error.hpp"

#include <array>
#include <ostream>

namespace blockscale {

std::string to_string(ErrorCode code) {
  static constexpr std::array kNames{"OK",
                                     "INVALID_VALUE",
                                     "HIPDNN_BACKEND_ERROR",
                                     "ATTRIBUTE_NOT_SET",
                                     "GRAPH_NOT_SUPPORTED",
                                     "SHAPE_DEDUCTION_FAILED",
                                     "INVALID_TENSOR_NAME",
                                     "INVALID_VARIANT_PACK",
                                     "GRAPH_EXECUTION_PLAN_CREATION_FAILED",
                                     "GRAPH_EXECUTION_FAILED",
                                     "HEURISTIC_QUERY_FAILED",
                                     "UNSUPPORTED_GRAPH_FORMAT",
                                     "CUDA_API_FAILED",
                                     "CUDNN_BACKEND_API_FAILED",
                                     "INVALID_CUDA_DEVICE",
                                     "HANDLE_ERROR",
                                     "NVRTC_COMPILATION_FAILED"};
  const auto index = static_cast<size_t>(code);
  return index < kNames.size() ? kNames[index] : "UNKNOWN";
}

std::ostream& operator<<(std::ostream& out, ErrorCode code) { return out << to_string(code); }

std::ostream& operator<<(std::ostream& out, const Error& error) {
  return out << '{' << error.code << ", " << error.err_msg << '}';
}

}  // namespace blockscale
