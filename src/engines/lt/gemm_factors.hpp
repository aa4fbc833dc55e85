#pragma once

namespace blockscale::lt {

// What a product is multiplied by, and what c is before the product is added.
struct GemmFactors {
  float of_product = 1;
  float to_overwrite = 0;
  float to_accumulate = 1;
};

}  // namespace blockscale::lt
