# What `cmake --install` gives C++ users: the library, its headers and a package for find_package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(headers ${CMAKE_INSTALL_INCLUDEDIR}/draftline)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/draftline)

install(TARGETS draftline EXPORT draftline INCLUDES DESTINATION ${headers})
install(DIRECTORY cpp/cache cpp/core cpp/engine cpp/facade cpp/gguf cpp/model cpp/ops
                  cpp/platform cpp/quant cpp/runner cpp/speculate
        DESTINATION ${headers} FILES_MATCHING PATTERN "*.h")
install(EXPORT draftline NAMESPACE draftline:: FILE draftlineConfig.cmake DESTINATION ${package})

# The C++ interface may change with any release.
write_basic_package_version_file(draftlineConfigVersion.cmake COMPATIBILITY ExactVersion)
install(FILES ${PROJECT_BINARY_DIR}/draftlineConfigVersion.cmake DESTINATION ${package})
