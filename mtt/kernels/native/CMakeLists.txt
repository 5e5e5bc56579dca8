cmake_minimum_required(VERSION 3.18)
project(mtt LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "The fused kernel needs the vector extensions of GCC or Clang.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE)

add_library(mtt_fused MODULE attention.cc layer.cc)
set_target_properties(mtt_fused PROPERTIES PREFIX "lib" SUFFIX ".so")
target_include_directories(mtt_fused SYSTEM PRIVATE "${JAXLIB}/include")

# tiles.cc is compiled once for each instruction set, and the choice is made at run time.
# A tile is VECTORS registers of LANES floats wide.
function(add_tiles name lanes vectors)
  add_library(tiles_${name} OBJECT tiles.cc)
  target_compile_definitions(tiles_${name}
    PRIVATE MTT_TILES=${name} MTT_LANES=${lanes} MTT_VECTORS=${vectors})
  target_compile_options(tiles_${name} PRIVATE -O3 -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(mtt_fused PRIVATE tiles_${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_tiles(avx512 16 4 -mavx512f -mfma)
  add_tiles(avx2 8 3 -mavx2 -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_tiles(neon 4 4)
else()
  message(FATAL_ERROR "The fused kernel has no tiles for ${CMAKE_SYSTEM_PROCESSOR}.")
endif()

install(TARGETS mtt_fused LIBRARY DESTINATION mtt/kernels)

# The kernel for NVIDIA GPUs is a library of its own, so that the one above never needs a driver.
option(MTT_CUDA "Build the CUDA kernel if nvcc is found" ON)
if(MTT_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(MTT_CUDA AND CMAKE_CUDA_COMPILER)
  # Machine code for Ampere, Ada and Hopper. The driver compiles the same PTX for later GPUs.
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
    add_library(mtt_cuda MODULE cuda/entry.cc cuda/attention.cu)
    set_target_properties(mtt_cuda PROPERTIES
      PREFIX "lib" SUFFIX ".so" CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
    target_include_directories(mtt_cuda PRIVATE cuda)
    target_include_directories(mtt_cuda SYSTEM PRIVATE "${JAXLIB}/include")
    target_compile_options(mtt_cuda PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:-arch=compute_80;-code=sm_80,sm_90,compute_80;--threads=2>")
    install(TARGETS mtt_cuda LIBRARY DESTINATION mtt/kernels)
  endif()
endif()
