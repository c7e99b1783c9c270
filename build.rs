//! Two things about linking that a manifest can't say.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const SHADOWS: [(&str, &str); 4] = [
    ("libc.so", "GROUP(-l:libc.a -l:libgcc_eh.a -l:libgcc.a)"),
    ("libgcc_s.so", "GROUP(-l:libgcc_eh.a -l:libgcc.a)"),
    ("libm.so", "INPUT(-l:libm.a)"),
    // Only the unit tests ask for this one.
    ("libseccomp.so", "INPUT(-l:libseccomp.a)"),
];

/// Written by `benches/order/update`.
const START_UP_FUNCTIONS: &str = "benches/order/functions.txt";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    let features = env::var("CARGO_CFG_TARGET_FEATURE").unwrap_or_default();
    if !features.split(',').any(|name| name == "crt-static") {
        link_statically(&folder)?;
    }
    if env::var("PROFILE").is_ok_and(|profile| profile == "release") {
        group_start_up_code(&folder)?;
    }
    Ok(())
}

/// The same binary is init in a microVM and runs inside images that have no libc, so it has to be a
/// static PIE however it was built, and `cargo install` reads no `.cargo/config.toml`. The shared
/// libraries that the standard library asks for are shadowed by scripts that name their archives.
fn link_statically(folder: &Path) -> io::Result<()> {
    for (name, script) in SHADOWS {
        fs::write(folder.join(name), script)?;
    }
    println!("cargo::rustc-link-arg=-L{}", folder.display());
    println!("cargo::rustc-link-arg=-static-pie");
    Ok(())
}

/// The kernel maps code 64 KiB at a time. Left scattered, the small part that a start runs would
/// fault in nearly all of the binary.
fn group_start_up_code(folder: &Path) -> io::Result<()> {
    println!("cargo::rerun-if-changed={START_UP_FUNCTIONS}");
    let names = fs::read_to_string(START_UP_FUNCTIONS)?;
    // A name ends in a hash that another compiler changes, so its stem follows as a second choice.
    let stems = names
        .lines()
        .filter_map(|name| Some(name.rsplit_once("17h")?.0));
    let rule = |name: &str| match name.ends_with(".o") {
        true => format!("*libc.a:{name}(.text .text.*)\n"),
        false => format!("*(.text.{name}* .text.unlikely.{name}*)\n"),
    };
    let rules: String = names.lines().chain(stems).map(rule).collect();
    let script = folder.join("order.ld");
    fs::write(
        &script,
        format!("SECTIONS {{ .text.start_up : {{\n{rules}}} }} INSERT BEFORE .text;\n"),
    )?;
    println!("cargo::rustc-link-arg-bins=-T{}", script.display());
    Ok(())
}
