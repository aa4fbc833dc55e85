#pragma once

#include <iosfwd>
#include <string>
#include <utility>

#include "blockscale/export.hpp"

namespace blockscale {

// hipDNN's codes, with its numbering.
enum class ErrorCode {
  OK,
  INVALID_VALUE,
  HIPDNN_BACKEND_ERROR,
  ATTRIBUTE_NOT_SET,
  GRAPH_NOT_SUPPORTED,
  SHAPE_DEDUCTION_FAILED,
  INVALID_TENSOR_NAME,
  INVALID_VARIANT_PACK,
  GRAPH_EXECUTION_PLAN_CREATION_FAILED,
  GRAPH_EXECUTION_FAILED,
  HEURISTIC_QUERY_FAILED,
  UNSUPPORTED_GRAPH_FORMAT,
  CUDA_API_FAILED,
  CUDNN_BACKEND_API_FAILED,
  INVALID_CUDA_DEVICE,
  HANDLE_ERROR,
  NVRTC_COMPILATION_FAILED,
};

BLOCKSCALE_API std::string to_string(ErrorCode code);

// What every fallible call returns. Comparisons look at the code alone.
struct [[nodiscard]] Error {
  ErrorCode code = ErrorCode::OK;
  std::string err_msg;

  Error() = default;
  Error(ErrorCode error_code, std::string message)
      : code(error_code), err_msg(std::move(message)) {}

  ErrorCode get_code() const { return code; }
  const std::string& get_message() const { return err_msg; }
  bool is_good() const { return code == ErrorCode::OK; }
  bool is_bad() const { return !is_good(); }

  bool operator==(ErrorCode other) const { return code == other; }
  bool operator==(const Error& other) const { return code == other.code; }
};

BLOCKSCALE_API std::ostream& operator<<(std::ostream& out, ErrorCode code);
BLOCKSCALE_API std::ostream& operator<<(std::ostream& out, const Error& error);

using error_t = Error;
using error_object = Error;
using error_code_t = ErrorCode;

}  // namespace blockscale

// Returns from the calling function if `call` gives a bad Error.
#define BLOCKSCALE_CHECK_ERROR(call)                                              \
  do {                                                                            \
    if (::blockscale::Error blockscale_error = (call); blockscale_error.is_bad()) \
      return blockscale_error;                                                    \
  } while (false)

#ifndef HIPDNN_CHECK_ERROR
#define HIPDNN_CHECK_ERROR(call) BLOCKSCALE_CHECK_ERROR(call)
#endif
