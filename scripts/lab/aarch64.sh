# A toolchain for aarch64, and an emulator to run what it builds. The standard library must be of
# the compiler's own release, so both come from conda-forge.
conda 'rust=1.94' 'rust-std-aarch64-unknown-linux-gnu=1.94'
apt_install libc6-dev-arm64-cross
programs aarch64-linux-gnu-gcc=gcc-aarch64-linux-gnu qemu-aarch64=qemu-user
