# It holds the whole library, so that it is one file to copy into hipDNN's folder.
add_library(blockscale_hipdnn_plugin MODULE plugin.cpp)
blockscale_add_schema(blockscale_hipdnn_plugin engine.fbs)
target_link_libraries(blockscale_hipdnn_plugin PRIVATE blockscale_objects)
# The vendor's handles live as long as the process, so the code that owns them does too.
target_link_options(blockscale_hipdnn_plugin PRIVATE LINKER:-z,nodelete
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(blockscale_hipdnn_plugin PROPERTIES LINKER_LANGUAGE CXX
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include(GNUInstallDirs)
install(TARGETS blockscale_hipdnn_plugin DESTINATION ${CMAKE_INSTALL_LIBDIR}/hipdnn_plugins/engines)
