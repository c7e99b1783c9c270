//! Stockade under a real kubelet and API server, chosen by `runtimeClassName`.

mod admission;
mod confinement;
mod egress;
mod pod;
#[path = "../rig/mod.rs"]
pub mod rig;
mod root_images;
mod workload;

fn kubectl(words: impl AsRef<str>) -> rig::Cmd {
    rig::start("kubernetes", "");
    rig::Cmd::new("kubectl").words(words)
}
