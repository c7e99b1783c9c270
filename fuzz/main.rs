//! libFuzzer's way into `stockade::fuzz`. `FUZZ_TARGET` names the target.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<stockade::fuzz::Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    stockade::fuzz::target(&name).expect("FUZZ_TARGET names a folder in seeds/")
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
