# The installed package, as outside projects use it. See package/run.cmake.
list(GET CMAKE_CUDA_ARCHITECTURES 0 architecture)
string(REPLACE -real "" architecture ${architecture}) # with PTX, for any later GPU
add_test(NAME package
         COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DGENERATOR=${CMAKE_GENERATOR} -DCXX=${CMAKE_CXX_COMPILER}
                 -DNVCC=${CMAKE_CUDA_COMPILER} -DARCHITECTURE=${architecture} -P ${CMAKE_CURRENT_LIST_DIR}/package/run.cmake)
set_tests_properties(package PROPERTIES LABELS package PROCESSORS 2)
