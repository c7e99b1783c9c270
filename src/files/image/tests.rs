use ruzstd::encoding::{CompressionLevel, compress_to_vec};

use super::*;
use base::error::Result;

/// A tar archive of empty files, with any name.
fn layer(names: &[&str]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for name in names {
        let mut header = tar::Header::new_gnu();
        header.set_size(0);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mode(0o644);
        // The crate writes no name with `..` in it, and has to write a long one.
        if archive.append_data(&mut header, name, &[][..]).is_err() {
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_cksum();
            archive.append(&header, &[][..]).unwrap();
        }
    }
    archive.into_inner().unwrap()
}

/// Unpacks these layers, each as `store` turns it.
fn unpack(all: &[Vec<u8>], store: fn(&[u8]) -> Vec<u8>) -> Result<tempfile::TempDir> {
    let describe = |it: &Vec<u8>| layers::Layer {
        size: store(it).len() as u64,
        digest: format!("sha256:{}", hex(Sha256::new_with_prefix(it))),
    };
    let root = tempfile::tempdir()?;
    for layer in all {
        let path = root.path().to_str().unwrap();
        layers::unpack(
            &store(layer)[..],
            &describe(layer),
            Default::default(),
            path,
        )?;
    }
    Ok(root)
}

#[test]
fn a_whiteout_hides_only_what_the_lower_layers_have() {
    let lower = layer(&["d/gone/deep", "d/kept", "o/old", "o/sub/old"]);
    let upper = layer(&["d/.wh.gone", "o/sub/new", "o/.wh..wh..opq", "n", ".wh.n"]);
    let root = unpack(&[lower, upper], <[u8]>::to_vec).unwrap();
    let has = |name| root.path().join(name).exists();
    assert_eq!(["d/kept", "o/sub/new", "n"].map(has), [true; 3]);
    assert_eq!(["d/gone", "o/old", "o/sub/old"].map(has), [false; 3]);
}

#[test]
fn a_name_that_climbs_or_passes_a_limit_is_an_error() {
    for (name, problem) in [
        ("a/../b", "has .. in it"),
        (".wh...", "whiteout of no file"),
        (&["a"; 257].join("/"), "more than 256 folders"),
        (&"a".repeat(2 << 20), "headers are too long"),
    ] {
        let error = unpack(&[layer(&[name])], <[u8]>::to_vec).unwrap_err();
        assert!(error.to_string().contains(problem), "{error}");
    }
}

#[test]
fn the_digest_covers_what_follows_the_archives_end() {
    let error = unpack(&[layer(&["a"])], |it| [it, b"more"].concat()).unwrap_err();
    assert!(error.to_string().contains("does not have the digest"));
}

#[test]
fn zstd_may_have_many_frames_and_skippable_ones() {
    let in_frames = |layer: &[u8]| {
        let compress = |it| compress_to_vec(it, CompressionLevel::Fastest);
        Vec::from_iter(layer.chunks(700).map(compress)).join(&b"\x50\x2a\x4d\x18\x02\0\0\0no"[..])
    };
    let root = unpack(&[layer(&["a", "b"]), layer(&["c"])], in_frames).unwrap();
    assert_eq!(root.path().read_dir().unwrap().count(), 3);
}

#[test]
fn a_missing_archive_has_a_typed_cause() {
    let error = source::Source::open("/absent.tar".as_ref()).err().unwrap();
    assert!(matches!(error.cause, base::error::Cause::NotFound(_)));
}
