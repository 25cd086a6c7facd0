# A source's language is set per directory, so the emulator's build of the mutants has its own.
set_source_files_properties(../kernels/backend.cu PROPERTIES LANGUAGE CXX)
karat_backend_library(mutants_emulator ../kernels/backend.cu)
target_link_libraries(mutants_emulator PRIVATE karat_emulator_runtime)
