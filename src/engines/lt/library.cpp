#include "engines/lt/library.hpp"

#include <cstdlib>
#include <map>
#include <mutex>

#include "base/failure.hpp"
#include "base/shared_library.hpp"

namespace blockscale::lt {
namespace {

std::vector<std::string> candidates() {
  if (const char* path = std::getenv("BLOCKSCALE_CUBLASLT"); path != nullptr && *path != '\0')
    return {path};
  const std::string name = concat("libcublasLt.so.", CUBLAS_VER_MAJOR);
  // The bare name also finds a copy that the process has loaded, as PyTorch does. After it come the
  // folders of NVIDIA's wheels beside our Python package, and the toolkit that built us.
  const std::string wheels = own_directory() + "/../nvidia/";
  return {name, concat(wheels, "cu", CUBLAS_VER_MAJOR, "/lib/", name),
          concat(wheels, "cublas/lib/", name), concat(BLOCKSCALE_CUDA_LIBRARY_DIR, "/", name)};
}

Library load() {
  SharedLibrary file(candidates());
  Library api;
#define BLOCKSCALE_BIND(name) file.bind(api.name, "cublasLt" #name)
  BLOCKSCALE_BIND(Create);
  BLOCKSCALE_BIND(GetStatusName);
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
  if (!file.failure().empty()) api.failure = "cuBLASLt did not load: " + file.failure();
  return api;
}

}  // namespace

const Library& library() {
  // Never destroyed, since plans in static storage release their descriptors through it.
  static const Library* const api = new Library(load());
  return *api;
}

void check(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(status == CUBLAS_STATUS_NOT_SUPPORTED ? ErrorCode::GRAPH_NOT_SUPPORTED
                                             : ErrorCode::CUDA_API_FAILED,
       "cuBLASLt could not ", action, ": ", library().GetStatusName(status));
}

cublasLtHandle_t handle_for(int device) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[device];
  if (handle == nullptr) check(library().Create(&handle), "start");
  return handle;
}

}  // namespace blockscale::lt
