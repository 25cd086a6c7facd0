# `cmake --install`. The component `runtime` is all that the program needs; `development` adds headers and the CMake
# package. The program finds its parts from its own place, so the folder names are fixed and the tree may be moved.
include(CMakePackageConfigHelpers)

# Libraries that a bare system lacks, such as fmt and OpenMP's, are copied into a folder that is karat's alone.
install(TARGETS karat EXPORT karat RUNTIME_DEPENDENCY_SET needed DESTINATION bin COMPONENT runtime)
install(RUNTIME_DEPENDENCY_SET needed DESTINATION lib/karat COMPONENT runtime
        PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so")
install(TARGETS karat-worker DESTINATION bin COMPONENT runtime)
install(DIRECTORY golden/data/ DESTINATION share/karat/goldens COMPONENT runtime)
install(DIRECTORY fuzz/corpus/ DESTINATION share/karat/corpus COMPONENT runtime)

set_target_properties(karat_views PROPERTIES EXPORT_NAME backend)
install(TARGETS karat_views EXPORT karat DESTINATION lib COMPONENT development INCLUDES DESTINATION include)
install(DIRECTORY kernels/include/ DESTINATION include COMPONENT development)

if(KARAT_HAVE_CUDA)
  set_target_properties(karat_vendor PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON) # cuBLAS stays in the toolkit
  install(TARGETS karat_cuda karat_emulator karat_vendor DESTINATION lib COMPONENT runtime)

  set_target_properties(karat_kernels PROPERTIES EXPORT_NAME kernels)
  set_target_properties(karat_emulator_runtime PROPERTIES EXPORT_NAME emulator)
  install(TARGETS karat_kernels karat_emulator_runtime EXPORT karat DESTINATION lib COMPONENT development)
endif()

set(package_dir lib/cmake/karat)
write_basic_package_version_file(karatConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT karat NAMESPACE karat:: FILE karatTargets.cmake DESTINATION ${package_dir} COMPONENT development)
install(FILES cmake/karatConfig.cmake cmake/CudaCompatibility.cmake ${PROJECT_BINARY_DIR}/karatConfigVersion.cmake
        DESTINATION ${package_dir} COMPONENT development)
