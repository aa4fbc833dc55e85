#include "base/failure.hpp"
#include "base/sizes.hpp"
#include "graph/nodes.hpp"
#include "graph/strides.hpp"

namespace blockscale::graph {

int sliced_axis(const SliceAttributes& node) {
  return checked_axis(describe_node(node), node.get_axis(), *node.get_x());
}

void infer(const SliceAttributes& node) {
  const TensorAttributes& x = *node.get_x();
  TensorAttributes& y = *node.get_y();
  if (bit_width(x.get_data_type()) < 8) {
    fail_invalid(describe(x), " has type ", x.get_data_type(), "; ", describe_node(node),
                 " needs elements of whole bytes");
  }
  const int axis = sliced_axis(node);
  Dims dims = x.get_dim();
  const int64_t start = node.get_start();
  const int64_t end = node.get_end().value_or(dims[axis]);
  const int64_t step = node.get_step().value_or(1);
  if (start < 0 || start >= end || end > dims[axis] || step < 1 || step > kMaxElements) {
    fail_invalid(describe_node(node), " takes ", start, " to ", end, " in steps of ", step,
                 "; expected a positive step, and a part of 0 to ", dims[axis],
                 " that is not empty, for axis ", axis, " of ", describe(x));
  }
  dims[axis] = ceil_div(end - start, step);
  infer_dims(y, dims, concat(describe(x), " and ", describe_node(node)));
  if (y.get_stride().empty()) y.set_stride(strides_in_order(dims, stride_order(x.get_stride())));
}

}  // namespace blockscale::graph
