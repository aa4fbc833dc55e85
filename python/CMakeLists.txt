find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS bindings.cpp shortcuts.cpp)
target_link_libraries(_core PRIVATE blockscale_objects)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  install(TARGETS _core DESTINATION blockscale)
else()
  # Beside the sources, so that PYTHONPATH=python is all that a checkout needs.
  set(BLOCKSCALE_PYTHON_FOLDER ${CMAKE_CURRENT_SOURCE_DIR}/blockscale CACHE PATH "Takes the module")
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${BLOCKSCALE_PYTHON_FOLDER})
endif()
