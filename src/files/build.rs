//! Takes the names of Docker's default registry from `oci-spec`. Its parser compiles a large regular expression,
//! which a start can't afford.

use oci_spec::distribution::{ParseError, Reference};

fn main() -> Result<(), ParseError> {
    let short: Reference = "image".parse()?;
    let (name, server) = (short.registry(), short.resolve_registry());
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-env=DEFAULT_REGISTRY={name}");
    println!("cargo::rustc-env=DEFAULT_REGISTRY_SERVER={server}");
    Ok(())
}
