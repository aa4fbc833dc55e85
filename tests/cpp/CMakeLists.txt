find_package(GTest QUIET)
if(NOT GTest_FOUND)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest
                       GIT_TAG v1.18.0 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(googletest)
endif()

add_executable(blockscale_tests
  cpu_test.cpp
  execute_test.cpp
  fold_test.cpp
  format_test.cpp
  fused_test.cpp
  json_test.cpp
  life_cycle_test.cpp
  quantize_node_test.cpp
  strides_test.cpp
  tiling_test.cpp
  validate_test.cpp
  vendor_abi_test.cpp)
if(BLOCKSCALE_HAS_CUDA)
  target_sources(blockscale_tests PRIVATE cuda_test.cpp matmul_descriptor_test.cpp
                 routes_gpu_test.cpp)
endif()
target_include_directories(blockscale_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(blockscale_tests PRIVATE -O1)
target_link_libraries(blockscale_tests PRIVATE blockscale_objects GTest::gtest_main)
add_test(NAME cpp COMMAND blockscale_tests)

if(BLOCKSCALE_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter)
endif()
find_path(BLOCKSCALE_ROCM_HEADERS hipblas-common/hipblas-common.h
          PATHS $ENV{ROCM_PATH}/include /opt/rocm/include ${Python_SITELIB}/triton/backends/amd/include)
if(BLOCKSCALE_ROCM_HEADERS)
  set_source_files_properties(vendor_abi_test.cpp PROPERTIES
                              COMPILE_OPTIONS "-isystem;${BLOCKSCALE_ROCM_HEADERS}")
endif()
