#pragma once

#define BLOCKSCALE_API __attribute__((visibility("default")))
