# Sets BLOCKSCALE_HAS_CUDA, and enables the language if it is.
set(BLOCKSCALE_HAS_CUDA OFF)
if(NOT BLOCKSCALE_CUDA)
  return()
endif()

function(blockscale_nvcc_accepts result compiler)
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${compiler} -E -x cu /dev/null
                  RESULT_VARIABLE refused OUTPUT_QUIET ERROR_QUIET)
  if(refused)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_package(CUDAToolkit 12.8 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  if(NOT BLOCKSCALE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "BLOCKSCALE_CUDA is on, but no CUDA toolkit 12.8 or later was found")
  endif()
  message(STATUS "No CUDA toolkit 12.8 or later: building for the CPU alone")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()

# nvcc refuses a GCC that is newer than it knows.
if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{CUDAHOSTCXX})
  find_program(BLOCKSCALE_NVCC_HOST NAMES ${CMAKE_CXX_COMPILER} g++-15 g++-14 g++-13 g++-12 g++
               VALIDATOR blockscale_nvcc_accepts)
  if(NOT BLOCKSCALE_NVCC_HOST)
    message(FATAL_ERROR "${CUDAToolkit_NVCC_EXECUTABLE} accepts none of the C++ compilers found. "
                        "Install an older g++ too, name one in CUDAHOSTCXX, or set BLOCKSCALE_CUDA=OFF.")
  endif()
  set(CMAKE_CUDA_HOST_COMPILER ${BLOCKSCALE_NVCC_HOST})
endif()

# Machine code for Ampere, which Ada runs too, and for Hopper; PTX for later chips.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80 90-real)
endif()
# Hopper has kernels of its own for the portable ones, and compiles their PTX if it is asked to.
set(BLOCKSCALE_PORTABLE_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES})
if(80 IN_LIST CMAKE_CUDA_ARCHITECTURES)
  list(REMOVE_ITEM BLOCKSCALE_PORTABLE_ARCHITECTURES 90-real)
endif()
enable_language(CUDA)
# The C++ runtime must come from the newer of the two compilers.
list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX "/gcc/")
# nvcc has C++23 only from 13.3 on, so kernels and the headers that they include keep to C++20.
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(BLOCKSCALE_HAS_CUDA ON)
