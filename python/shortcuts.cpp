// Calls that were made before. Their checks and plans depend only on the arguments' signatures, and
// take the interpreter longer than a small kernel runs.
#include <array>
#include <vector>

#include "calls.hpp"

namespace blockscale::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

constexpr size_t kMostShortcuts = 1024;
constexpr uintptr_t kAlignment = 16;  // Layouts know no more of an address.

// The plan takes the arrays' addresses in order, and then those of a new result, if any.
struct Shortcut {
  Plan plan;
  nb::object stream;
  nb::object new_workspace;  // None if there is none.
  nb::object new_result;     // None if the last array takes the result.
  nb::object before_write;
};

struct Names {
  static nb::handle of(const char* text) { return PyUnicode_InternFromString(text); }

  nb::handle data_ptr = of("data_ptr");
  nb::handle dtype = of("dtype");
  nb::handle shape = of("shape");
  nb::handle stride = of("stride");
  nb::handle strides = of("strides");
  nb::handle device = of("device");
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
    std::vector<void*> addresses;
    addresses.reserve(16);
    const nb::object key = key_of(function, options, arrays, addresses);
    const nb::object found = key.is_valid()
                                 ? nb::borrow(PyDict_GetItemWithError(known_.ptr(), key.ptr()))
                                 : nb::object();
    if (!found.is_valid()) PyErr_Clear();  // An option may have no hash.
    if (!found.is_valid() || is_recording()) return function(options, arrays);

    const auto& shortcut = nb::cast<const Shortcut&>(found);
    nb::object result = arrays[arrays.size() - 1];
    if (shortcut.new_result.is_none()) {
      shortcut.before_write(result);
    } else {
      result = shortcut.new_result();
      result.type().is(tensor_type_) ? add_buffers(result, addresses)
                                     : addresses.push_back(address_of(result));
    }
    const nb::object workspace =
        shortcut.new_workspace.is_none() ? nb::none() : shortcut.new_workspace();
    void* scratch = workspace.is_none() ? nullptr : address_of(workspace);
    const Handle handle(shortcut.plan.get_device(),
                        address(nb::cast<uintptr_t>(shortcut.stream())));
    const nb::gil_scoped_release others_may_run;
    check(shortcut.plan.execute(handle, addresses, scratch));
    return result;
  }

  void remember(nb::handle function, const nb::tuple& options, const nb::tuple& arrays,
                nb::handle shortcut) {
    std::vector<void*> addresses;
    const nb::object key = key_of(function, options, arrays, addresses);
    if (known_.size() >= kMostShortcuts) known_.clear();
    if (key.is_valid() && PyDict_SetItem(known_.ptr(), key.ptr(), shortcut.ptr()) != 0)
      PyErr_Clear();
  }

  void clear() { known_.clear(); }

 private:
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
  bool sign(nb::handle array, bool is_weights, nb::list& key, std::vector<void*>& addresses) const {
    const auto add = [&](auto&&... parts) { (key.append(parts), ...); };
    if (array.is_none()) {
      add(array);
    } else if (array.type().is(tensor_type_)) {
      const nb::object signature = array.attr(names_.signature);
      add_buffers(array, addresses);
      add(signature, is_weights && add_fold_table(array, addresses));
      return !signature.is_none();
    } else if (array.type().is(numpy_type_)) {
      addresses.push_back(address_of(array));
      add(array.attr(names_.dtype), array.attr(names_.shape), array.attr(names_.strides));
    } else if (torch_type_.is_valid() &&
               PyType_IsSubtype(Py_TYPE(array.ptr()),
                                reinterpret_cast<PyTypeObject*>(torch_type_.ptr())) != 0) {
      addresses.push_back(address_of(array));
      add(array.attr(names_.dtype), array.attr(names_.shape), array.attr(names_.stride)(),
          array.attr(names_.device), array.attr(names_.is_neg)(),
          reinterpret_cast<uintptr_t>(addresses.back()) % kAlignment);
    } else {
      return false;
    }
    return true;
  }

  // Null unless all is usual. It gathers the addresses of `arrays`, whose second is weights.
  nb::object key_of(nb::handle function, const nb::tuple& options, const nb::tuple& arrays,
                    std::vector<void*>& addresses) const {
    nb::list key;
    key.append(function);
    key.append(options);
    // 0 equals False, and 1.0 equals 1, but the checks tell them apart.
    for (const nb::handle option : options) key.append(option.type());
    try {
      if (current_device_.is_valid()) key.append(current_device_());
      for (size_t at = 0; at < arrays.size(); ++at) {
        if (!sign(arrays[at], at == 1, key, addresses)) return {};
      }
    } catch (const nb::python_error& error) {
      // A PyTorch array that is not dense.
      if (!error.matches(PyExc_RuntimeError)) throw;
      return {};
    }
    return nb::steal(PyList_AsTuple(key.ptr()));
  }

  Names names_;
  nb::object tensor_type_;
  nb::object numpy_type_;
  nb::object recording_;
  nb::object torch_type_;
  nb::object current_device_;
  nb::dict known_;
};

}  // namespace

void bind_shortcuts(nb::module_& module) {
  nb::class_<Shortcut>(module, "Shortcut")
      .def(nb::init<Plan, nb::object, nb::object, nb::object, nb::object>(), "plan"_a, "stream"_a,
           "new_workspace"_a.none(), "new_result"_a.none(), "before_write"_a);
  nb::class_<Shortcuts>(module, "Shortcuts")
      .def(nb::init<nb::object, nb::object>())
      .def("watch_tensors", &Shortcuts::watch_tensors)
      .def("watch_torch", &Shortcuts::watch_torch, "type"_a, "current_device"_a.none())
      .def("call", &Shortcuts::call)
      .def("remember", &Shortcuts::remember)
      .def("clear", &Shortcuts::clear);
}

}  // namespace blockscale::python
