cmake_minimum_required(VERSION 3.25)
project(cuda_own_ops LANGUAGES CXX CUDA)
find_package(karat REQUIRED)
enable_testing()

# Small cases keep the emulator quick.
karat_add_tests(own SOURCES kernels.cu OWN_OPS ops.cpp EMULATOR
                ARGS --kernel correct --cases 2000 --where "tokens<=8 heads<=4 pairs<=256 rows<=8 cols<=4096 classes<=4096 spare<=64")
