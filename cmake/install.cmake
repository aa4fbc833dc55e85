include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/blockscale)
install(TARGETS blockscale EXPORT blockscale INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT blockscale NAMESPACE blockscale:: FILE blockscaleConfig.cmake
        DESTINATION ${package_directory})
write_basic_package_version_file(blockscaleConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/blockscaleConfigVersion.cmake DESTINATION ${package_directory})
