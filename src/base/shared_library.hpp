#pragma once

#include <string>
#include <vector>

namespace blockscale {

// A library opened at run time. It is never closed: plans may use it until the process ends.
class SharedLibrary {
 public:
  // Opens the first of `candidates` that loads.
  explicit SharedLibrary(const std::vector<std::string>& candidates);

  // Looks a function up. A missing one counts as a failure to load.
  template <class Function>
  void bind(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(find(name));
  }

  // Empty if the library and every bound function were found.
  const std::string& failure() const { return failure_; }

 private:
  void* find(const char* name);

  void* handle_ = nullptr;
  std::string failure_;
};

// The folder of the binary that holds this library's code.
std::string own_directory();

}  // namespace blockscale
