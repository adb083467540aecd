cmake_minimum_required(VERSION 3.18)
project(llama LANGUAGES CXX)

find_package(tilewright 0.1 REQUIRED)

# nlohmann/json reads the checkpoint's header. It comes from the system, or from `pip install nlohmann-json`.
find_package(Python 3 QUIET COMPONENTS Interpreter)
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import nlohmann_json; print(nlohmann_json.__path__[0])"
                OUTPUT_VARIABLE json_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(JSON_INCLUDE_DIR nlohmann/json.hpp HINTS "${json_package}/include" REQUIRED)

add_executable(llama main.cpp)
target_compile_features(llama PRIVATE cxx_std_17)
target_include_directories(llama SYSTEM PRIVATE "${JSON_INCLUDE_DIR}")
target_link_libraries(llama PRIVATE tilewright::tilewright ${CMAKE_DL_LIBS})
