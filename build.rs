//! Links every executable of this package as a static PIE.
//!
//! The same binary is init in a microVM and runs inside images that have no libc, so it has to be
//! static however it was built. `+crt-static` can't be set from a manifest, and `cargo install`
//! reads no `.cargo/config.toml`. Instead, the shared libraries that the standard library asks for
//! are shadowed by linker scripts that name their archives.

use std::{env, fs, io, path::PathBuf};

const SHADOWS: [(&str, &str); 4] = [
    ("libc.so", "GROUP(-l:libc.a -l:libgcc_eh.a -l:libgcc.a)"),
    ("libgcc_s.so", "GROUP(-l:libgcc_eh.a -l:libgcc.a)"),
    ("libm.so", "INPUT(-l:libm.a)"),
    // Only the unit tests link it, to compare filters.
    ("libseccomp.so", "INPUT(-l:libseccomp.a)"),
];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let already_static = env::var("CARGO_CFG_TARGET_FEATURE")
        .is_ok_and(|features| features.split(',').any(|name| name == "crt-static"));
    if already_static {
        return Ok(());
    }
    let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    for (name, script) in SHADOWS {
        fs::write(folder.join(name), script)?;
    }
    println!("cargo::rustc-link-arg=-L{}", folder.display());
    println!("cargo::rustc-link-arg=-static-pie");
    Ok(())
}
