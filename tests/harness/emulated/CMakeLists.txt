# A source's language is set per directory, so the emulator's build of the faulty kernels has its own.
set_source_files_properties(../faulty_kernels.cu PROPERTIES LANGUAGE CXX)
karat_backend_library(faulty_emulator ../faulty_kernels.cu)
target_link_libraries(faulty_emulator PRIVATE karat_emulator_runtime)
