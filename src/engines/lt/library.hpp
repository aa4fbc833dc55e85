// cuBLASLt, opened at run time so that the library loads and works without it.
#pragma once

#include <cublasLt.h>

#include <string>

namespace blockscale::lt {

// The vendor's functions, under their names less the prefix.
struct Library {
  decltype(&cublasLtCreate) Create = nullptr;
  decltype(&cublasLtGetStatusName) GetStatusName = nullptr;
  decltype(&cublasLtMatmulDescCreate) MatmulDescCreate = nullptr;
  decltype(&cublasLtMatmulDescDestroy) MatmulDescDestroy = nullptr;
  decltype(&cublasLtMatmulDescSetAttribute) MatmulDescSetAttribute = nullptr;
  decltype(&cublasLtMatmulDescGetAttribute) MatmulDescGetAttribute = nullptr;
  decltype(&cublasLtMatrixLayoutCreate) MatrixLayoutCreate = nullptr;
  decltype(&cublasLtMatrixLayoutDestroy) MatrixLayoutDestroy = nullptr;
  decltype(&cublasLtMatrixLayoutSetAttribute) MatrixLayoutSetAttribute = nullptr;
  decltype(&cublasLtMatmulPreferenceCreate) MatmulPreferenceCreate = nullptr;
  decltype(&cublasLtMatmulPreferenceDestroy) MatmulPreferenceDestroy = nullptr;
  decltype(&cublasLtMatmulPreferenceSetAttribute) MatmulPreferenceSetAttribute = nullptr;
  decltype(&cublasLtMatmulAlgoGetHeuristic) MatmulAlgoGetHeuristic = nullptr;
  decltype(&cublasLtMatmul) Matmul = nullptr;

  // Why none of them may be called; empty if all is well.
  std::string failure;
};

const Library& library();

// Throws Failure unless the status is success.
void check(cublasStatus_t status, const char* action);

// One for each device, for the life of the process. The device is the current one.
cublasLtHandle_t handle_for(int device);

}  // namespace blockscale::lt
