//! Builds the host-name library that the binary embeds: a static binary cannot itself be preloaded.

use std::error::Error;
use std::path::PathBuf;

const SOURCE: &str = "src/node/process/hostname.c";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let library = PathBuf::from(std::env::var("OUT_DIR")?).join("hostname.so");
    // Only the compiler is taken from `cc`: its flags are for static linking.
    let status = std::process::Command::new(cc::Build::new().try_get_compiler()?.path())
        .args(["-shared", "-fPIC", "-nostdlib", "-Os", "-s", "-fno-stack-protector", SOURCE, "-o"])
        .arg(library)
        .status()?;
    if status.success() { Ok(()) } else { Err(format!("compiling {SOURCE}: {status}").into()) }
}
