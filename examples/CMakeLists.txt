# Also a project of its own, against an installed blockscale.
cmake_minimum_required(VERSION 3.25)
if(NOT TARGET blockscale::blockscale)
  project(blockscale_examples CXX)
  find_package(blockscale REQUIRED)
endif()

add_executable(mx_matmul mx_matmul.cpp)
target_link_libraries(mx_matmul PRIVATE blockscale::blockscale)
