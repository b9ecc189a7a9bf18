cmake_minimum_required(VERSION 3.20)
project(cutstan LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
option(CUTSTAN_WERROR "Treat compiler warnings as errors" OFF)
option(CUTSTAN_SANITIZE "Build with AddressSanitizer, UndefinedBehaviorSanitizer and library assertions" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)
find_package(Eigen3 3.4 CONFIG REQUIRED PATH_SUFFIXES cmeel.prefix/share/eigen3/cmake)

# The sources in cpp/<directory> become the extension cutstan.<package>.<name>.
function(add_extension name directory package)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS cpp/${directory}/*.cpp)
  pybind11_add_module(${name} NO_EXTRAS ${sources})
  target_include_directories(${name} PRIVATE cpp)
  target_link_libraries(${name} PRIVATE Eigen3::Eigen Threads::Threads ${CMAKE_DL_LIBS})
  # No fused multiply-add: a seed must give the same draws on every worker.
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=off $<$<BOOL:${CUTSTAN_WERROR}>:-Werror>)
  if(CUTSTAN_SANITIZE)
    set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    # -UNDEBUG turns on Eigen's assertions. -O1 and -g1 keep the build short and the reports readable.
    target_compile_options(${name} PRIVATE ${sanitizers} -O1 -g1 -UNDEBUG -D_GLIBCXX_ASSERTIONS)
    target_link_options(${name} PRIVATE ${sanitizers})
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION cutstan/${package})
endfunction()

add_extension(_reach analysis analysis)
add_extension(_native engines engines)
# The code that is specific to stanli 0.24 lies in one directory, so that an upgrade can delete it.
file(GLOB stanli_sources CONFIGURE_DEPENDS src/cutstan/engines/stanli/v0_24/native/*.cpp)
target_sources(_native PRIVATE ${stanli_sources})
target_include_directories(_native PRIVATE src/cutstan)
add_extension(_sampler sampler inference)
# Most of the sampler's compile time goes on Eigen's templates, which a unity build instantiates once per batch.
set_target_properties(_sampler PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 11)
