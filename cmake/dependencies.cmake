# Installed packages come first. A pinned download serves users who lack one.
include(FetchContent)

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

# Sets <name>_INCLUDE_DIRS for a library of which only the headers are used.
function(blockscale_find_headers name version target repository tag folder)
  find_package(${name} ${version} QUIET)
  if(${name}_FOUND)
    get_target_property(directories ${target} INTERFACE_INCLUDE_DIRECTORIES)
  else()
    message(STATUS "${name} is not installed; downloading ${tag}")
    FetchContent_Declare(${name} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON
                         SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(${name})
    set(directories ${${name}_SOURCE_DIR}/${folder})
  endif()
  set(${name}_INCLUDE_DIRS ${directories} PARENT_SCOPE)
endfunction()

blockscale_find_headers(hwy 1.0.3 hwy::hwy https://github.com/google/highway 1.4.0 .)
blockscale_find_headers(nlohmann_json 3.11 nlohmann_json::nlohmann_json
                        https://github.com/nlohmann/json v3.12.0 include)

# The schema compiler and the headers must be of one release.
find_program(BLOCKSCALE_FLATC flatc)
find_package(FlatBuffers 2.0.8 QUIET NAMES FlatBuffers flatbuffers)
if(BLOCKSCALE_FLATC AND FlatBuffers_FOUND)
  get_target_property(flatbuffers_INCLUDE_DIRS flatbuffers::flatbuffers INTERFACE_INCLUDE_DIRECTORIES)
  set(flatc_command ${BLOCKSCALE_FLATC})
else()
  message(STATUS "FlatBuffers or flatc is not installed; downloading v25.12.19")
  set(FLATBUFFERS_BUILD_TESTS OFF CACHE BOOL "")
  set(FLATBUFFERS_INSTALL OFF CACHE BOOL "")
  FetchContent_Declare(flatbuffers GIT_REPOSITORY https://github.com/google/flatbuffers
                       GIT_TAG v25.12.19 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(flatbuffers)
  set(flatbuffers_INCLUDE_DIRS ${flatbuffers_SOURCE_DIR}/include)
  set(flatc_command flatc)
endif()

# Lets a target include <name>_generated.h. The target blockscale_schemas makes them all.
add_custom_target(blockscale_schemas)
function(blockscale_add_schema target schema)
  get_filename_component(name ${schema} NAME_WE)
  set(folder ${PROJECT_BINARY_DIR}/generated)
  add_custom_command(OUTPUT ${folder}/${name}_generated.h DEPENDS ${schema}
    COMMAND ${flatc_command} --cpp --scoped-enums -o ${folder} ${CMAKE_CURRENT_SOURCE_DIR}/${schema})
  add_custom_target(blockscale_${name}_schema DEPENDS ${folder}/${name}_generated.h)
  add_dependencies(blockscale_schemas blockscale_${name}_schema)
  add_dependencies(${target} blockscale_${name}_schema)
  target_include_directories(${target} SYSTEM PRIVATE ${folder} ${flatbuffers_INCLUDE_DIRS})
endfunction()
