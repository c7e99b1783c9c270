//! Stockade under Docker 28.

pub mod docker;
#[path = "docker/real_work.rs"]
mod real_work;
pub mod rig;
#[path = "docker/root_images.rs"]
mod root_images;

const RELEASE: &str = "28";

/// Docker 20.10 has no such option.
#[test]
fn an_annotation_gives_an_open_tier_a_list() {
    for handler in [
        rig::Handler::Standard,
        rig::Handler::Untrusted,
        rig::Handler::Microvm,
    ] {
        let options = "--network bridge --annotation dev.stockade.egress=example.com";
        assert_eq!(docker::run(handler, options).sh(rig::LISTED).ok(), "hello");
    }
}

crate::in_each_profile!(an_annotation_makes_a_variable_a_secret);

fn an_annotation_makes_a_variable_a_secret(profile: rig::Profile) {
    let options = format!(
        "--network bridge -e API_KEY={} --annotation dev.stockade.secrets=API_KEY@example.com {}",
        rig::KEY,
        rig::with_curl("ro")
    );
    assert_eq!(
        docker::Container::idle(profile, &options)
            .exec(rig::USES_SECRET)
            .ok(),
        rig::HAS_SECRET
    );
}
