#include "engines/lt/matmul_descriptor.hpp"

namespace blockscale::lt {

template <class Value>
void MatmulDescriptor::set(int attribute, Value value) {
  library_->check(library_->api().MatmulDescSetAttribute(
                      get(), attribute, static_cast<const void*>(&value), sizeof(Value)),
                  "set an attribute of a matmul");
}

MatmulDescriptor::MatmulDescriptor(const Library& library, const Config& config)
    : library_(&library), config_(config) {
  const Constants& known = library.constants();
  void* created = nullptr;
  library.check(
      library.api().MatmulDescCreate(&created, known.compute_32f, library.type_of(DataType::FLOAT)),
      "describe a matmul");
  descriptor_ = {created, library.api().MatmulDescDestroy};
  set<int32_t>(known.transpose_a, config.transposes_a ? known.op_t : known.op_n);
  set<int32_t>(known.transpose_b, config.transposes_b ? known.op_t : known.op_n);
  if (config.has_device_factors) set<int32_t>(known.pointer_mode, known.pointers_to_device);
  if (!config.has_block_scales) return;
  set<int32_t>(known.a_scale_mode, known.blocks_of_32);
  set<int32_t>(known.b_scale_mode, known.blocks_of_32);
}

MatmulDescriptor MatmulDescriptor::clone_with_scales(const void* a, const void* b) const {
  MatmulDescriptor clone(*library_, config_);
  clone.set(library_->constants().a_scale_pointer, a);
  clone.set(library_->constants().b_scale_pointer, b);
  return clone;
}

}  // namespace blockscale::lt
