// The whole public API.
#pragma once

#include "blockscale/buffer.hpp"
#include "blockscale/error.hpp"
#include "blockscale/formats.hpp"
#include "blockscale/graph/graph.hpp"
#include "blockscale/handle.hpp"
#include "blockscale/plan.hpp"
#include "blockscale/prepare.hpp"
#include "blockscale/settings.hpp"
#include "blockscale/types.hpp"
