add_subdirectory(emulated)
karat_backend_library(mutants_cuda kernels/backend.cu)
target_include_directories(mutants_cuda PRIVATE ${PROJECT_SOURCE_DIR}/kernels)
target_compile_options(mutants_cuda PRIVATE --expt-relaxed-constexpr)

add_executable(karat-detection detection.cpp)
target_link_libraries(karat-detection PRIVATE karat_runner)
target_compile_options(karat-detection PRIVATE -O0) # it spends its time in the libraries
add_dependencies(karat-detection mutants_emulator)

add_test(NAME mutants.detection.emulator COMMAND karat-detection emulator)
add_test(NAME mutants.detection.cuda COMMAND karat-detection cuda)
set_tests_properties(mutants.detection.emulator PROPERTIES LABELS "mutants;emulator")
set_tests_properties(mutants.detection.cuda PROPERTIES LABELS "mutants;cuda;gpu" SKIP_RETURN_CODE 77)
