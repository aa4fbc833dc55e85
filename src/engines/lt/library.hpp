// cuBLASLt and hipBLASLt, opened at run time. Their functions match but for the prefix, and their
// enumerations are C ints whose numbers differ.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/shared_library.hpp"
#include "blockscale/handle.hpp"
#include "problem/view.hpp"

namespace blockscale::lt {

struct Functions {
  int (*Create)(void** handle);
  int (*MatmulDescCreate)(void** descriptor, int compute_type, int scale_type);
  int (*MatmulDescDestroy)(void* descriptor);
  int (*MatmulDescSetAttribute)(void* descriptor, int attribute, const void* value, size_t bytes);
  int (*MatmulDescGetAttribute)(void* descriptor, int attribute, void* value, size_t bytes,
                                size_t* written);
  int (*MatrixLayoutCreate)(void** layout, int type, uint64_t rows, uint64_t columns,
                            int64_t pitch);
  int (*MatrixLayoutDestroy)(void* layout);
  int (*MatrixLayoutSetAttribute)(void* layout, int attribute, const void* value, size_t bytes);
  int (*MatmulPreferenceCreate)(void** preference);
  int (*MatmulPreferenceDestroy)(void* preference);
  int (*MatmulPreferenceSetAttribute)(void* preference, int attribute, const void* value,
                                      size_t bytes);
  int (*MatmulAlgoGetHeuristic)(void* handle, void* descriptor, void* a, void* b, void* c, void* d,
                                void* preference, int wanted, void* results, int* found);
  int (*Matmul)(void* handle, void* descriptor, const void* alpha, const void* a, void* a_layout,
                const void* b, void* b_layout, const void* beta, const void* c, void* c_layout,
                void* d, void* d_layout, const void* algorithm, void* workspace,
                size_t workspace_bytes, void* stream);
};

struct Constants {
  int not_supported;
  int op_n;
  int op_t;
  int compute_32f;
  int transpose_a;
  int transpose_b;
  int a_scale_pointer;
  int b_scale_pointer;
  int a_scale_mode;
  int b_scale_mode;
  int blocks_of_32;
  // Only cuBLASLt is asked for factors on the device.
  int pointer_mode = 0;
  int pointers_to_device = 0;
  int batch_count;
  int batch_stride;
  int most_workspace;
  // A heuristic's result starts with its algorithm, and has the workspace's size here.
  size_t result_workspace_offset;
  std::map<DataType, int> types;
  std::map<int, uint32_t> preferences;  // Others than the workspace's.
};

constexpr size_t kMostResultBytes = 128;

// One of the vendor's descriptors, layouts or preferences.
using Object = std::unique_ptr<void, int (*)(void*)>;

// An operand's E8M0 scales, on their way to the layout that the vendor reads.
struct ScaleCopy {
  int64_t bytes = 0;  // 0 if they lie so already.
  std::function<void(const uint8_t* from, uint8_t* to, void* stream)> run;
};

struct OperandScales {
  int64_t rows;
  int64_t blocks;
  int64_t row_step;
  int64_t block_step;
  bool runs_along_k;  // Of the elements.
};

class Library {
 public:
  virtual ~Library() = default;
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  const std::string& name() const { return name_; }
  // Why no function may be called; empty if all is well.
  std::string failure() const;
  const Functions& api() const { return api_; }
  const Constants& constants() const { return constants_; }

  // These throw Failure.
  void check(int status, const char* action) const;
  int type_of(DataType type) const;
  Object make_layout(int type, int64_t rows, int64_t columns, int64_t pitch) const;
  // Calls use(a handle of the current device that suits the stream).
  void with_handle(int device, void* stream, const std::function<void(void*)>& use) const;
  virtual ScaleCopy plan_scales(const OperandScales& scales, int device) const = 0;

 protected:
  // `shares_handles`: one handle may serve many streams and threads at once.
  Library(std::string name, const std::string& prefix, const std::vector<std::string>& candidates,
          DeviceKind kind, bool shares_handles, Constants constants);

  SharedLibrary& file() { return file_; }
  virtual std::string status_name(int status) const = 0;

 private:
  struct Context {
    void* handle = nullptr;
    std::mutex mutex;
  };

  std::string name_;
  SharedLibrary file_;
  DeviceKind kind_;
  bool shares_handles_;
  Functions api_{};
  Constants constants_;
  mutable std::mutex mutex_;
  mutable std::map<std::pair<int, void*>, Context> contexts_;
};

// Both live as long as the process, since plans in static storage release their objects through
// them. In a build without CUDA the first throws Failure.
const Library& cublaslt();
const Library& hipblaslt();

}  // namespace blockscale::lt
