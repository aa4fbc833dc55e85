# Measures the machine that it is built on.
add_executable(cpu_limits EXCLUDE_FROM_ALL cpu_limits.cpp)
target_compile_options(cpu_limits PRIVATE -march=native -ffp-contract=fast)
target_link_libraries(cpu_limits PRIVATE OpenMP::OpenMP_CXX)
