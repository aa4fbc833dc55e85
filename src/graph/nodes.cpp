// The rules that several nodes share.
#include "graph/nodes.hpp"

#include "base/failure.hpp"
#include "graph/strides.hpp"

namespace blockscale::graph {

int checked_axis(const std::string& node, std::optional<int64_t> axis, const TensorAttributes& x) {
  const int64_t last = std::ssize(x.get_dim()) - 1;
  const int64_t value = axis.value_or(last);
  if (value < 0 || value > last) {
    fail_invalid(node, " has axis ", value, "; expected 0 to ", last, " for ", describe(x),
                 " with dims ", x.get_dim());
  }
  return static_cast<int>(value);
}

void infer_dims(TensorAttributes& output, const Dims& dims, const std::string& source) {
  if (!output.get_dim().empty() && output.get_dim() != dims) {
    fail_invalid(describe(output), " has dims ", output.get_dim(), "; expected ", dims, " from ",
                 source);
  }
  output.set_dim(dims);
}

void check_global_scale(const TensorAttributes& global, const TensorAttributes& x) {
  if (global.get_data_type() != DataType::FLOAT) {
    fail_invalid(describe(global), " has type ", global.get_data_type(),
                 "; a global scale has type float");
  }
  if (!broadcasts_to(global.get_dim(), x.get_dim())) {
    fail_invalid(describe(global), " has dims ", global.get_dim(), ", which do not broadcast to ",
                 describe(x), " with dims ", x.get_dim());
  }
}

}  // namespace blockscale::graph
