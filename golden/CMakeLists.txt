include(CheckCSourceCompiles)

find_package(HDF5 1.10.7 REQUIRED COMPONENTS C)
find_package(ZLIB REQUIRED)
find_package(nlohmann_json 3 REQUIRED)

# Static HDF5 lets the program run on a host without it. What its archive needs differs between distributions, so a
# trial link decides.
list(GET HDF5_C_LIBRARIES 0 hdf5_shared)
cmake_path(GET hdf5_shared PARENT_PATH hdf5_folder)
set(archives)
foreach(name hdf5 sz aec z)
  find_library(KARAT_${name}_ARCHIVE lib${name}.a HINTS ${hdf5_folder})
  if(KARAT_${name}_ARCHIVE)
    list(APPEND archives ${KARAT_${name}_ARCHIVE})
  endif()
endforeach()
list(APPEND archives ${CMAKE_DL_LIBS} m pthread)
set(CMAKE_REQUIRED_INCLUDES ${HDF5_C_INCLUDE_DIRS})
set(CMAKE_REQUIRED_LIBRARIES ${archives})
check_c_source_compiles("#include <hdf5.h>
int main(void) { return H5Fopen(\"\", H5F_ACC_RDONLY, H5P_DEFAULT) < 0 || H5Pset_deflate(H5P_DEFAULT, 1) < 0; }"
                        KARAT_STATIC_HDF5)

file(GLOB sources CONFIGURE_DEPENDS *.cpp files/*.cpp)
add_library(karat_golden STATIC ${sources})
target_include_directories(karat_golden SYSTEM PRIVATE ${HDF5_C_INCLUDE_DIRS})
target_precompile_headers(karat_golden REUSE_FROM karat_reference)
target_link_libraries(karat_golden PUBLIC karat_reference PRIVATE nlohmann_json::nlohmann_json)
if(KARAT_STATIC_HDF5)
  target_link_libraries(karat_golden PRIVATE ${archives})
else()
  target_link_libraries(karat_golden PRIVATE ${HDF5_C_LIBRARIES} ZLIB::ZLIB)
endif()
