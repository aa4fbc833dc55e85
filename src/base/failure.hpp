// Inside the library errors are exceptions; guarded() turns them into an Error at the API's edge.
#pragma once

#include <exception>
#include <new>
#include <sstream>
#include <string>
#include <vector>

#include "blockscale/error.hpp"

namespace blockscale {

class Failure : public std::exception {
 public:
  explicit Failure(Error error) : error_(std::move(error)) {}
  const Error& error() const { return error_; }
  const char* what() const noexcept override { return error_.err_msg.c_str(); }

 private:
  Error error_;
};

template <class Part>
void write_part(std::ostream& out, const Part& part) {
  out << part;
}

// Long lists are cut, so that a message stays readable whatever the input.
template <class Item>
void write_part(std::ostream& out, const std::vector<Item>& items) {
  constexpr size_t kShown = 12;
  out << '[';
  for (size_t i = 0; i < items.size() && i < kShown; ++i) out << (i > 0 ? ", " : "") << items[i];
  out << (items.size() > kShown ? ", ...]" : "]");
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (write_part(out, parts), ...);
  return std::move(out).str();
}

template <class... Parts>
[[noreturn]] void fail(ErrorCode code, const Parts&... parts) {
  throw Failure(Error(code, concat(parts...)));
}

template <class... Parts>
[[noreturn]] void fail_invalid(const Parts&... parts) {
  fail(ErrorCode::INVALID_VALUE, parts...);
}

template <class... Parts>
[[noreturn]] void fail_unset(const Parts&... parts) {
  fail(ErrorCode::ATTRIBUTE_NOT_SET, parts...);
}

inline void throw_if_bad(Error error) {
  if (error.is_bad()) throw Failure(std::move(error));
}

template <class Work>
Error guarded(const Work& work) {
  try {
    work();
    return {};
  } catch (const Failure& failure) {
    return failure.error();
  } catch (const std::bad_alloc&) {
    return {ErrorCode::HIPDNN_BACKEND_ERROR, "out of host memory"};
  } catch (const std::exception& error) {
    return {ErrorCode::HIPDNN_BACKEND_ERROR, concat("internal error: ", error.what())};
  }
}

}  // namespace blockscale
