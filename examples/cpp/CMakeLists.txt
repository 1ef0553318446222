cmake_minimum_required(VERSION 3.16)
project(bot CXX)

find_package(shmrate 0.1 REQUIRED)
find_package(CURL 7.84 REQUIRED)

add_executable(bot bot.cpp)
target_compile_features(bot PRIVATE cxx_std_17)
target_link_libraries(bot PRIVATE shmrate::shmrate CURL::libcurl)
