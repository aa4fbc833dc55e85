// Calls that were made before. Their checks and plans depend only on the arguments' signatures, and
// take the interpreter longer than a small kernel runs.
#include <array>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "calls.hpp"

namespace blockscale::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

constexpr size_t kMostShortcuts = 1024;
constexpr intptr_t kAlignment = 16;  // Layouts know no more of an address.

// The plan takes the arrays' addresses in order, and then those of a new result, if any.
struct Shortcut {
  Plan plan;
  nb::object stream;
  nb::object allocate;    // From a size and a stream to a workspace's address.
  nb::object release;     // The stream's work on it may still be waiting.
  nb::object new_result;  // None if the last array takes the result.
  nb::object before_write;
};

// All that a call's checks and plan depend on. Objects count by their identity, but for the
// options.
struct Key {
  std::vector<int64_t> words;
  nb::tuple options;

  bool operator==(const Key& other) const {
    return words == other.words && options.equal(other.options);
  }
};

struct HashKey {
  size_t operator()(const Key& key) const {
    size_t hash = 0;
    for (const int64_t word : key.words) hash = (hash ^ word) * 0x9e3779b97f4a7c15U + (hash >> 32);
    return hash;
  }
};

// What a look at the arguments finds.
struct Survey {
  Key key;
  std::vector<void*> addresses;
  std::vector<nb::object>* kept = nullptr;  // If set, it keeps the key's objects alive.

  void add(int64_t word) { key.words.push_back(word); }
  void add_identity(nb::handle object) {
    add(reinterpret_cast<intptr_t>(object.ptr()));
    if (kept != nullptr) kept->push_back(nb::borrow(object));
  }
  void add_integers(nb::handle tuple) {
    add(PyTuple_Size(tuple.ptr()));
    for (const nb::handle item : nb::borrow<nb::tuple>(tuple)) add(nb::cast<int64_t>(item));
  }
};

struct Known {
  std::shared_ptr<const Shortcut> shortcut;
  std::vector<nb::object> kept;
};

struct Names {
  static nb::handle of(const char* text) { return PyUnicode_InternFromString(text); }

  nb::handle data_ptr = of("data_ptr");
  nb::handle dtype = of("dtype");
  nb::handle shape = of("shape");
  nb::handle stride = of("stride");
  nb::handle strides = of("strides");
  nb::handle get_device = of("get_device");
  nb::handle is_neg = of("is_neg");
  nb::handle version = of("_version");
  nb::handle ctypes = of("ctypes");
  nb::handle pointer = of("data");
  nb::handle signature = of("_signature");
  nb::handle fold = of("_fold");
  std::array<nb::handle, 3> buffers{of("_data"), of("_scales"), of("_global")};
};

class Shortcuts {
 public:
  Shortcuts(nb::object numpy_type, nb::object recording)
      : numpy_type_(std::move(numpy_type)), recording_(std::move(recording)) {}

  void watch_tensors(nb::object type) { tensor_type_ = std::move(type); }
  void watch_torch(nb::object type, nb::object current_device) {
    torch_type_ = std::move(type);
    if (!current_device.is_none()) current_device_ = std::move(current_device);
  }

  nb::object call(nb::handle function, const nb::tuple& options, const nb::tuple& arrays) const {
    Survey survey{{{}, options}};
    const auto found = fill(survey, function, arrays) ? known_.find(survey.key) : known_.end();
    if (found == known_.end() || is_recording()) return function(options, arrays);

    const std::shared_ptr shortcut = found->second.shortcut;
    nb::object result = arrays[arrays.size() - 1];
    if (shortcut->new_result.is_none()) {
      shortcut->before_write(result);
    } else {
      result = shortcut->new_result();
      result.type().is(tensor_type_) ? add_buffers(result, survey.addresses)
                                     : survey.addresses.push_back(address_of(result));
    }
    run(*shortcut, survey.addresses);
    return result;
  }

  void remember(nb::handle function, const nb::tuple& options, const nb::tuple& arrays,
                const Shortcut& shortcut) {
    Known known{std::make_shared<Shortcut>(shortcut)};
    Survey survey{{{}, options}, {}, &known.kept};
    if (known_.size() >= kMostShortcuts) clear();
    if (fill(survey, function, arrays)) known_.insert_or_assign(survey.key, std::move(known));
  }

  void clear() { std::exchange(known_, {}); }

 private:
  static void run(const Shortcut& shortcut, std::span<void* const> addresses) {
    const Plan& plan = shortcut.plan;
    const nb::object stream = shortcut.stream();
    const Handle handle(plan.get_device(), address(nb::cast<uintptr_t>(stream)));
    const int64_t size = plan.get_workspace_size();
    const nb::object workspace = size == 0 ? nb::int_(0) : shortcut.allocate(size, stream);
    void* start = address(nb::cast<uintptr_t>(workspace));
    const Error error = [&] {
      const nb::gil_scoped_release others_may_run;
      return plan.execute(handle, addresses, start);
    }();
    if (size > 0) shortcut.release(workspace);
    check(error);
  }

  bool is_recording() const {
    PyObject* plans = nullptr;
    if (PyContextVar_Get(recording_.ptr(), nullptr, &plans) != 0) throw nb::python_error();
    return !nb::steal(plans).is_none();
  }

  void* address_of(nb::handle array) const {
    return address(nb::cast<uintptr_t>(
        array.type().is(numpy_type_) ? nb::object(array.attr(names_.ctypes).attr(names_.pointer))
                                     : array.attr(names_.data_ptr)()));
  }

  void add_buffers(nb::handle tensor, std::vector<void*>& addresses) const {
    for (const nb::handle name : names_.buffers) {
      const nb::object array = tensor.attr(name);
      if (!array.is_none()) addresses.push_back(address_of(array));
    }
  }

  // A prepared Tensor has its table only while its bytes have not changed.
  bool add_fold_table(nb::handle tensor, std::vector<void*>& addresses) const {
    const nb::object fold = tensor.attr(names_.fold);
    if (fold.is_none()) return false;
    const auto parts = nb::borrow<nb::tuple>(fold);
    const auto versions = nb::borrow<nb::tuple>(parts[2]);
    for (size_t at = 0; at < 2; ++at) {
      if (!tensor.attr(names_.buffers.at(at)).attr(names_.version).equal(versions[at]))
        return false;
    }
    addresses.push_back(address_of(parts[0]));
    return true;
  }

  // False for an array that is not usual.
  bool add_array(Survey& survey, nb::handle array, bool is_weights) const {
    survey.add_identity(array.type());
    if (array.is_none()) return true;
    if (array.type().is(tensor_type_)) {
      const nb::object signature = array.attr(names_.signature);
      survey.add_identity(signature);
      add_buffers(array, survey.addresses);
      survey.add(is_weights && add_fold_table(array, survey.addresses) ? 1 : 0);
      return !signature.is_none();
    }
    const bool is_numpy = array.type().is(numpy_type_);
    if (!is_numpy && (!torch_type_.is_valid() ||
                      PyType_IsSubtype(Py_TYPE(array.ptr()),
                                       reinterpret_cast<PyTypeObject*>(torch_type_.ptr())) == 0))
      return false;
    survey.addresses.push_back(address_of(array));
    survey.add_identity(nb::getattr(array, names_.dtype));
    survey.add_integers(nb::getattr(array, names_.shape));
    survey.add_integers(is_numpy ? nb::getattr(array, names_.strides)
                                 : array.attr(names_.stride)());
    if (is_numpy) return true;
    survey.add(nb::cast<int64_t>(array.attr(names_.get_device)()));
    survey.add(reinterpret_cast<intptr_t>(survey.addresses.back()) % kAlignment);
    return array.attr(names_.is_neg)().is(Py_False);
  }

  // False unless all is usual. The second array is weights.
  bool fill(Survey& survey, nb::handle function, const nb::tuple& arrays) const {
    survey.key.words.reserve(64);
    survey.addresses.reserve(16);
    survey.add_identity(function);
    // 0 equals False, and 1.0 equals 1, but the checks tell them apart.
    for (const nb::handle option : survey.key.options) survey.add_identity(option.type());
    try {
      survey.add(nb::hash(survey.key.options));
      if (current_device_.is_valid()) survey.add(nb::cast<int64_t>(current_device_()));
      for (size_t at = 0; at < arrays.size(); ++at) {
        if (!add_array(survey, arrays[at], at == 1)) return false;
      }
    } catch (const nb::python_error& error) {
      // An option with no hash, or a PyTorch array that is not dense.
      if (!error.matches(PyExc_TypeError) && !error.matches(PyExc_RuntimeError)) throw;
      return false;
    } catch (const nb::cast_error&) {  // Symbolic extents.
      return false;
    }
    return true;
  }

  Names names_;
  nb::object tensor_type_;
  nb::object numpy_type_;
  nb::object recording_;
  nb::object torch_type_;
  nb::object current_device_;
  std::unordered_map<Key, Known, HashKey> known_;
};

}  // namespace

void bind_shortcuts(nb::module_& module) {
  nb::class_<Shortcut>(module, "Shortcut")
      .def(nb::init<Plan, nb::object, nb::object, nb::object, nb::object, nb::object>(), "plan"_a,
           "stream"_a, "allocate"_a.none(), "release"_a.none(), "new_result"_a.none(),
           "before_write"_a);
  nb::class_<Shortcuts>(module, "Shortcuts")
      .def(nb::init<nb::object, nb::object>())
      .def("watch_tensors", &Shortcuts::watch_tensors)
      .def("watch_torch", &Shortcuts::watch_torch, "type"_a, "current_device"_a.none())
      .def("call", &Shortcuts::call)
      .def("remember", &Shortcuts::remember)
      .def("clear", &Shortcuts::clear);
}

}  // namespace blockscale::python
