# Stand-ins for the vendors' libraries on GPUs that have MX units. They share no code with ours.
add_library(rocm_double MODULE rocm_double.cpp)
if(BLOCKSCALE_HAS_CUDA)
  add_library(cublaslt_double MODULE cublaslt_double.cpp)
  target_link_libraries(cublaslt_double PRIVATE CUDA::cudart_static)
endif()
