#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "blockscale/error.hpp"
#include "blockscale/types.hpp"

namespace blockscale::graph {

// Dims and strides count elements, also for types narrower than a byte.
class TensorAttributes {
 public:
  TensorAttributes() = default;

  // A scalar that is part of the graph and needs no buffer.
  template <class Scalar>
    requires std::is_arithmetic_v<Scalar>
  explicit TensorAttributes(Scalar value) {
    set_value(value);
  }

  TensorAttributes& set_uid(int64_t uid) { return set(uid_, uid); }
  TensorAttributes& clear_uid() { return set(uid_, std::nullopt); }
  TensorAttributes& set_name(std::string name) { return set(name_, std::move(name)); }
  TensorAttributes& set_data_type(DataType type) { return set(data_type_, type); }
  TensorAttributes& set_dim(std::vector<int64_t> dim) { return set(dim_, std::move(dim)); }
  TensorAttributes& set_stride(std::vector<int64_t> stride) {
    return set(stride_, std::move(stride));
  }
  TensorAttributes& set_is_virtual(bool is_virtual) { return set(is_virtual_, is_virtual); }
  TensorAttributes& set_output(bool is_output) { return set_is_virtual(!is_output); }
  // A promise about the buffer's address, in bytes. GPU plans rely on it, and check it.
  TensorAttributes& set_alignment(int64_t alignment) { return set(alignment_, alignment); }
  TensorAttributes& clear_value() { return set(value_, std::nullopt); }

  // Also sets the data type, and dim = stride = {1}.
  template <class Scalar>
    requires std::is_arithmetic_v<Scalar>
  TensorAttributes& set_value(Scalar value) {
    value_ = static_cast<double>(value);
    return set_data_type(scalar_type<Scalar>()).set_dim({1}).set_stride({1});
  }

  int64_t get_uid() const { return uid_.value_or(0); }
  bool has_uid() const { return uid_.has_value(); }
  const std::string& get_name() const { return name_; }
  DataType get_data_type() const { return data_type_; }
  const std::vector<int64_t>& get_dim() const { return dim_; }
  const std::vector<int64_t>& get_stride() const { return stride_; }
  bool get_is_virtual() const { return is_virtual_; }
  int64_t get_alignment() const { return alignment_; }
  const std::optional<double>& get_value() const { return value_; }
  // The product of the dims; the largest int64_t if that overflows.
  BLOCKSCALE_API int64_t get_volume() const;

  BLOCKSCALE_API Error validate() const;

 private:
  template <class Scalar>
  static constexpr DataType scalar_type() {
    if (std::is_same_v<Scalar, bool>) return DataType::BOOLEAN;
    if (std::is_same_v<Scalar, uint8_t>) return DataType::UINT8;
    if (std::is_same_v<Scalar, float>) return DataType::FLOAT;
    if (std::is_floating_point_v<Scalar>) return DataType::DOUBLE;
    return std::is_same_v<Scalar, int32_t> ? DataType::INT32 : DataType::INT64;
  }

  template <class Field, class Value>
  TensorAttributes& set(Field& field, Value&& value) {
    field = std::forward<Value>(value);
    return *this;
  }

  std::optional<int64_t> uid_;
  std::string name_;
  DataType data_type_ = DataType::NOT_SET;
  std::vector<int64_t> dim_;
  std::vector<int64_t> stride_;
  bool is_virtual_ = false;
  int64_t alignment_ = 16;
  std::optional<double> value_;
};

using TensorPtr = std::shared_ptr<TensorAttributes>;
using Tensor_attributes = TensorAttributes;

}  // namespace blockscale::graph
