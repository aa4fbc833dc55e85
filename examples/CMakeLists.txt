# Also a project of its own, against an installed blockscale.
cmake_minimum_required(VERSION 4.4)
if(NOT TARGET blockscale::blockscale)
  project(blockscale_examples CXX)
  find_package(blockscale REQUIRED)
endif()

foreach(name mx_matmul ported_from_hipdnn verify_native)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE blockscale::blockscale)
endforeach()
