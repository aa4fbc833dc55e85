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

blockscale_find_headers(hwy 1.0.3 hwy::hwy https://github.com/google/highway 1.0.3 .)
blockscale_find_headers(nlohmann_json 3.11 nlohmann_json::nlohmann_json
                        https://github.com/nlohmann/json v3.11.3 include)
