//! libFuzzer's way into `targets`. `FUZZ_TARGET` names the target.

#![no_main]

mod targets;

use std::sync::LazyLock;

static TARGET: LazyLock<targets::Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    targets::target(&name).expect("FUZZ_TARGET names a folder in seeds/")
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
