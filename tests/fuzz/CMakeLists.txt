# libFuzzer targets. They need clang, and -fsanitize=fuzzer-no-link on the whole build.
foreach(name json binary plugin)
  add_executable(fuzz_${name} fuzz_${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE blockscale_objects)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  set_target_properties(fuzz_${name} PROPERTIES EXCLUDE_FROM_ALL ON)
endforeach()
target_sources(fuzz_plugin PRIVATE ${PROJECT_SOURCE_DIR}/plugin/plugin.cpp)
# The fuzzer declares the entry points as a host would, with types of its own.
set_target_properties(fuzz_plugin PROPERTIES UNITY_BUILD OFF)
add_dependencies(fuzz_plugin blockscale_schemas rocm_double)
target_include_directories(fuzz_plugin SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated
                           ${flatbuffers_INCLUDE_DIRS})
