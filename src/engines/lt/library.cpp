#include "engines/lt/library.hpp"

#include <utility>

#include "base/failure.hpp"
#include "engines/gpu_runtime.hpp"

namespace blockscale::lt {

Library::Library(std::string name, const std::string& prefix,
                 const std::vector<std::string>& candidates, DeviceKind kind, bool shares_handles,
                 Constants constants)
    : name_(std::move(name)),
      file_(candidates),
      kind_(kind),
      shares_handles_(shares_handles),
      constants_(std::move(constants)) {
#define BLOCKSCALE_BIND(function) file_.bind(api_.function, (prefix + #function).c_str())
  BLOCKSCALE_BIND(Create);
  BLOCKSCALE_BIND(MatmulDescCreate);
  BLOCKSCALE_BIND(MatmulDescDestroy);
  BLOCKSCALE_BIND(MatmulDescSetAttribute);
  BLOCKSCALE_BIND(MatmulDescGetAttribute);
  BLOCKSCALE_BIND(MatrixLayoutCreate);
  BLOCKSCALE_BIND(MatrixLayoutDestroy);
  BLOCKSCALE_BIND(MatrixLayoutSetAttribute);
  BLOCKSCALE_BIND(MatmulPreferenceCreate);
  BLOCKSCALE_BIND(MatmulPreferenceDestroy);
  BLOCKSCALE_BIND(MatmulPreferenceSetAttribute);
  BLOCKSCALE_BIND(MatmulAlgoGetHeuristic);
  BLOCKSCALE_BIND(Matmul);
#undef BLOCKSCALE_BIND
}

std::string Library::failure() const {
  return file_.failure().empty() ? "" : concat(name_, " did not load: ", file_.failure());
}

void Library::check(int status, const char* action) const {
  if (status == 0) return;
  const ErrorCode otherwise =
      kind_ == DeviceKind::CUDA ? ErrorCode::CUDA_API_FAILED : ErrorCode::HIPDNN_BACKEND_ERROR;
  fail(status == constants_.not_supported ? ErrorCode::GRAPH_NOT_SUPPORTED : otherwise, name_,
       " could not ", action, ": ", status_name(status));
}

int Library::type_of(DataType type) const {
  const auto found = constants_.types.find(type);
  if (found == constants_.types.end())
    fail(ErrorCode::GRAPH_NOT_SUPPORTED, name_, " has no type ", type);
  return found->second;
}

Object Library::make_layout(int type, int64_t rows, int64_t columns, int64_t pitch) const {
  for (const int64_t extent : {rows, columns, pitch}) {
    if (!std::in_range<int32_t>(extent))
      fail(ErrorCode::GRAPH_NOT_SUPPORTED, "an extent of ", extent, " is past ", name_, "'s limit");
  }
  void* created = nullptr;
  check(api_.MatrixLayoutCreate(&created, type, rows, columns, pitch), "describe a matrix");
  return {created, api_.MatrixLayoutDestroy};
}

void Library::with_handle(int device, void* stream, const std::function<void(void*)>& use) const {
  std::unique_lock table_lock(mutex_);
  Context& context = contexts_[{device, shares_handles_ ? nullptr : stream}];
  if (context.handle == nullptr) {
    const OutsideCapture outside(kind_);
    void* created = nullptr;
    check(api_.Create(&created), "start");
    context.handle = created;
  }
  table_lock.unlock();
  std::unique_lock lock(context.mutex, std::defer_lock);
  if (!shares_handles_) lock.lock();
  use(context.handle);
}

}  // namespace blockscale::lt
