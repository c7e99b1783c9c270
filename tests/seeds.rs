//! Runs the fuzzer's targets on the inputs in `fuzz/seeds`.

#[path = "../fuzz/targets.rs"]
mod targets;

use std::path::Path;

use targets::target;

#[test]
fn every_seed_and_every_past_finding_passes_its_target() {
    let entries = |folder: &Path| {
        folder
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path())
    };
    let mut count = 0;
    for folder in entries(&Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds")) {
        let run = target(folder.file_name().unwrap().to_str().unwrap()).unwrap();
        for seed in entries(&folder) {
            println!("{}", seed.display());
            run(&std::fs::read(seed).unwrap());
            count += 1;
        }
    }
    assert!(count > 0);
}
