# A toolchain whose extension runs wherever torch's own wheel does. scripts/build-wheels fills the
# folder in PLIANT_TOOLCHAIN: `new` has glibc 2.28, LLVM and a C++20 libstdc++, and `old` the libstdc++
# that manylinux_2_28 promises.
set(new $ENV{PLIANT_TOOLCHAIN}/new)
set(old $ENV{PLIANT_TOOLCHAIN}/old)
file(GLOB gcc ${new}/lib/gcc/x86_64-conda-linux-gnu/*)

set(CMAKE_C_COMPILER clang-19)
set(CMAKE_CXX_COMPILER clang++-19)
set(CMAKE_C_COMPILER_TARGET x86_64-conda-linux-gnu)
set(CMAKE_CXX_COMPILER_TARGET x86_64-conda-linux-gnu)
set(CMAKE_SYSROOT ${new}/x86_64-conda-linux-gnu/sysroot)
set(CMAKE_C_FLAGS_INIT "--gcc-install-dir=${gcc}")
set(CMAKE_CXX_FLAGS_INIT "--gcc-install-dir=${gcc} -ffunction-sections -fdata-sections")
set(CMAKE_EXE_LINKER_FLAGS_INIT "-fuse-ld=lld")
# The process has one libstdc++, which is also torch's. Only what an old one lacks is linked in. These
# come first, or the linker would find those functions in libtorch, whose other builds may lack them.
set(CMAKE_MODULE_LINKER_FLAGS_INIT
    "-fuse-ld=lld -Wl,--icf=safe,-O2 -nostdlib++ ${old}/lib/libstdc++.so.6 ${gcc}/libstdc++.a -lpthread")
set(CMAKE_PREFIX_PATH ${new})
set(LLVM_DIR ${new}/lib/cmake/llvm)
set(ZLIB_USE_STATIC_LIBS ON)
