cmake_minimum_required(VERSION 3.16)
project(train LANGUAGES CXX)

find_package(ProfileAgent 0.1 REQUIRED)

add_executable(train train.cpp)
target_compile_features(train PRIVATE cxx_std_17)
target_compile_options(train PRIVATE -O2 -Wall -Wextra -Werror)
target_link_libraries(train PRIVATE ProfileAgent::profile_agent)
