#include "base/shared_library.hpp"

#include <dlfcn.h>

#include <filesystem>

#include "base/failure.hpp"

namespace blockscale {

SharedLibrary::SharedLibrary(const std::vector<std::string>& candidates) {
  std::string first_reason;
  for (const std::string& candidate : candidates) {
    handle_ = dlopen(candidate.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    if (first_reason.empty()) first_reason = dlerror();
  }
  failure_ = first_reason;
}

void* SharedLibrary::find(const char* name) {
  if (!failure_.empty()) return nullptr;
  void* symbol = dlsym(handle_, name);
  if (symbol == nullptr) failure_ = concat("the library lacks ", name);
  return symbol;
}

std::string own_directory() {
  Dl_info info{};
  if (dladdr(reinterpret_cast<void*>(&own_directory), &info) == 0) return ".";
  return std::filesystem::path(info.dli_fname).parent_path();
}

}  // namespace blockscale
