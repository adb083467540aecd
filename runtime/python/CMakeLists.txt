execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
                    callable.cpp invocation.cpp jit.cpp library.cpp module.cpp session.cpp state.cpp
                    values.cpp)
target_include_directories(_native PRIVATE ../src)
target_compile_options(_native PRIVATE -Wall -Wextra -fno-plt)
target_link_libraries(_native PRIVATE tilewright ${CMAKE_DL_LIBS})
set_target_properties(_native PROPERTIES UNITY_BUILD ON INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _native LIBRARY DESTINATION tilewright)
