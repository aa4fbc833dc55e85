# Compiled once, and linked into the shared library, the Python module and the tests.
add_library(blockscale_objects OBJECT
  base/error.cpp
  base/parallel.cpp
  base/shared_library.cpp
  engines/cpu/amx.cpp
  engines/cpu/cpu_engine.cpp
  engines/cpu/elementwise.cpp
  engines/cpu/epilogue.cpp
  engines/cpu/kernels.cpp
  engines/cpu/late_scales.cpp
  engines/cpu/matmul.cpp
  engines/cpu/panel_product.cpp
  engines/cpu/route.cpp
  engines/cpu/tile_sums.cpp
  engines/cpu/tiling.cpp
  engines/cuda/fold/schedule.cpp
  engines/cuda/fused/tiling.cpp
  engines/cuda/kernels/sheet.cpp
  engines/cuda/route_choice.cpp
  engines/cuda/tiled/split.cpp
  engines/cuda/vendor_product.cpp
  engines/engines.cpp
  engines/gpu_runtime.cpp
  engines/hip/hip_runtime.cpp
  engines/lt/gemm.cpp
  engines/lt/hipblaslt.cpp
  engines/lt/known_answer.cpp
  engines/lt/library.cpp
  engines/lt/lt_engine.cpp
  engines/lt/matmul_descriptor.cpp
  engines/lt/native_route.cpp
  engines/lt/rules.cpp
  engines/reference/reference_engine.cpp
  format/names.cpp
  graph/binary.cpp
  graph/dequantize_node.cpp
  graph/json.cpp
  graph/matmul_node.cpp
  graph/model.cpp
  graph/nodes.cpp
  graph/pointwise_node.cpp
  graph/quantize_node.cpp
  graph/scale_layout.cpp
  graph/slice_node.cpp
  graph/strides.cpp
  graph/tensor_attributes.cpp
  graph/validate.cpp
  match/epilogue_chain.cpp
  match/match.cpp
  match/program_builder.cpp
  match/swizzle.cpp
  problem/groups.cpp
  problem/simplify.cpp
  runtime/argument_checks.cpp
  runtime/device.cpp
  runtime/graph_description.cpp
  runtime/graph_life_cycle.cpp
  runtime/graph_storage.cpp
  runtime/plan.cpp
  runtime/planner.cpp
  runtime/prepare.cpp)
target_include_directories(blockscale_objects PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE .)
target_include_directories(blockscale_objects SYSTEM PRIVATE ${hwy_INCLUDE_DIRS}
                           ${nlohmann_json_INCLUDE_DIRS})
blockscale_add_schema(blockscale_objects graph/hipdnn.fbs)
target_link_libraries(blockscale_objects PUBLIC OpenMP::OpenMP_CXX Threads::Threads ${CMAKE_DL_LIBS})
# Every engine must round alike, so no compiler may fuse a multiply and an add by itself. The other
# two flags change no value; they let loops with selects and square roots vectorise.
set(cuda_options --fmad=false --expt-relaxed-constexpr --compress-mode=size)
target_compile_options(blockscale_objects PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-trapping-math;-fno-math-errno>"
  "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
set_source_files_properties(runtime/device.cpp PROPERTIES
  COMPILE_DEFINITIONS BLOCKSCALE_VERSION="${PROJECT_VERSION}")
# Highway's own assertions would need its library, and its emulated vectors lose FP16's Inf and NaN.
set_source_files_properties(engines/cpu/kernels.cpp PROPERTIES COMPILE_DEFINITIONS
  "HWY_IS_DEBUG_BUILD=0;HWY_BROKEN_EMU128=1;HWY_DISABLED_TARGETS=~(HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_SCALAR)")
# Highway's vectors can go into std::array only if both have one target. No cipher is ever run.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  set_source_files_properties(engines/cpu/kernels.cpp PROPERTIES COMPILE_OPTIONS -march=armv8-a+crypto)
endif()

if(BLOCKSCALE_HAS_CUDA)
  target_sources(blockscale_objects PRIVATE
    engines/cuda/convert/copy.cu
    engines/cuda/convert/dequantize.cu
    engines/cuda/convert/quantize.cu
    engines/cuda/convert/route.cpp
    engines/cuda/cuda_engine.cpp
    engines/cuda/driver.cpp
    engines/cuda/fold/route.cpp
    engines/cuda/fused/finish.cu
    engines/cuda/fused/route.cpp
    engines/cuda/fused/token_copy.cu
    engines/cuda/kernels/elementwise.cu
    engines/cuda/kernels/factor_tables.cu
    engines/cuda/kernels/finish.cu
    engines/cuda/kernels/general_matmul.cu
    engines/cuda/kernels/quantize.cu
    engines/cuda/kernels/widen.cu
    engines/cuda/separate_epilogue.cpp
    engines/cuda/staged_output.cpp
    engines/cuda/tensor_map.cpp
    engines/cuda/tiled/direct_product.cu
    engines/cuda/tiled/direct_route.cpp
    engines/cuda/tiled/widened_route.cpp
    engines/cuda/widened_operands.cpp
    engines/cuda/widened_route.cpp
    engines/lt/cublaslt.cpp)
  # These use instructions that only Hopper has.
  add_library(blockscale_hopper STATIC
    engines/cuda/fold/fold_tokens.cu
    engines/cuda/fold/fold_weights.cu
    engines/cuda/fold/product.cu
    engines/cuda/fold/repack.cu
    engines/cuda/fused/hopper_product.cu
    engines/cuda/fused/hopper_thin_product.cu
    engines/cuda/fused/paired_product.cu
    engines/cuda/fused/single_product.cu
    engines/cuda/fused/wide_product.cu
    engines/cuda/tiled/widened_product.cu)
  set_target_properties(blockscale_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  add_library(blockscale_portable STATIC engines/cuda/fused/portable_product.cu)
  set_target_properties(blockscale_portable PROPERTIES
    CUDA_ARCHITECTURES "${BLOCKSCALE_PORTABLE_ARCHITECTURES}")
  foreach(kernels IN ITEMS blockscale_hopper blockscale_portable)
    target_include_directories(${kernels} PRIVATE ${PROJECT_SOURCE_DIR}/include .)
    target_compile_options(${kernels} PRIVATE ${cuda_options})
  endforeach()
  target_link_libraries(blockscale_objects PUBLIC blockscale_hopper blockscale_portable CUDA::cudart_static)
  set_source_files_properties(engines/lt/cublaslt.cpp PROPERTIES
    COMPILE_DEFINITIONS BLOCKSCALE_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
else()
  target_sources(blockscale_objects PRIVATE engines/cuda/absent.cpp)
endif()

if(NOT SKBUILD)
  add_library(blockscale SHARED)
  add_library(blockscale::blockscale ALIAS blockscale)
  target_link_libraries(blockscale PRIVATE blockscale_objects)
  target_include_directories(blockscale PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  # The public headers ask no more, so that users can include them in CUDA sources.
  target_compile_features(blockscale PUBLIC cxx_std_20)
  target_link_options(blockscale PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
  set_target_properties(blockscale PROPERTIES LINKER_LANGUAGE CXX VERSION ${PROJECT_VERSION}
                        SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()
